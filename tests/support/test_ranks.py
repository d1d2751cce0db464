import json

import numpy as np
import pandas as pd
import pytest
from launching import finish, torchrun
from oracles import assert_same_report

import torch_linreg as tl

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(rng, tmp_path):
    table = pd.DataFrame({"a": 1e6 + rng.normal(size=50_003), "k": rng.choice(["p", "q"], 50_003)})
    table["y"] = 2 * table.a + (table.k == "q") + rng.normal(size=50_003)
    table.loc[50_001:, "k"], table.loc[7, "a"] = "late", np.nan
    (tmp_path / "parts").mkdir()
    table[:50_000].to_csv(tmp_path / "parts" / "0.csv", index=False)
    table[50_000:].to_csv(tmp_path / "parts" / "1.csv", index=False)
    return tmp_path / "parts"


def test_three_ranks_on_two_unequal_files(command, folder, port, tmp_path):
    fit = ["fit", folder, "--target", "y", "--json", "--robust", "HC1", "--out", tmp_path / "m"]
    out, err, code = finish(torchrun(*port, "--nproc-per-node", 3, "-m", "torch_linreg", *fit))
    assert code == 0, err
    assert err.count("Saved the model") == 1
    assert tl.load(tmp_path / "m").coefficients == json.loads(out)["coefficients"]
    found = json.loads(out)
    assert "Only 2 of 3 ranks" in found["notices"].pop(0)
    assert_same_report(found, command(*fit).json, 1e-9)


def test_two_nodes(command, folder, port):
    fit = [
        "fit",
        folder,
        "--target",
        "y",
        "--json",
        "--missing",
        "fill",
        "--l2",
        0.1,
        "--holdout",
        0.3,
    ]
    agents = [
        torchrun(*port, "--nnodes", 2, "--node-rank", r, "-m", "torch_linreg", *fit) for r in (0, 1)
    ]
    (out, err, code), (silence, _, other_code) = map(finish, agents)
    assert (code, other_code, silence) == (0, 0, ""), err
    assert_same_report(json.loads(out), command(*fit).json, 1e-9)


def test_bad_data_on_one_rank_ends_all_with_the_cause(folder, port):
    (folder / "1.csv").write_text("a,k,y\n1,p,2\n1o,p,2\n")
    fit = ["-m", "torch_linreg", "fit", folder, "--target", "y"]
    out, err, code = finish(torchrun(*port, "--nproc-per-node", 2, *fit))
    assert (out, code) == ("", 1)
    assert err.count("1.csv, row 3, column 'a': '1o'") == 1


def test_the_command_keeps_a_checkpoint_of_several_ranks(command, folder, port, tmp_path):
    fit = ["fit", folder, "--target", "y", "--json", "--lr", 1e-13, "--epochs", 3]
    kept = ["--checkpoint", tmp_path / "c"]
    out, err, code = finish(
        torchrun(*port, "--nproc-per-node", 2, "-m", "torch_linreg", *fit, *kept)
    )
    assert code == 0, err
    assert json.loads(out)["coefficients"] == pytest.approx(command(*fit).json["coefficients"])
    assert "other ranks" in command(*fit, *kept).err


FROM_PYTHON = """
import json, os, sys, torch, torch.distributed as dist, torch_linreg as tl

dist.init_process_group("gloo")
sys.addaudithook(lambda event, _: event == "pickle.find_class" and os._exit(9))
rank, world, (X, y), found = dist.get_rank(), dist.group.WORLD, tl.load_houses(), {}
own = [slice(0, 0), slice(0, 1), slice(1, 8)][rank]
if rank == 1:
    tl.fit(X, y)  # no group was asked for, so this must not wait for the others
result = tl.fit(X[own], y[own], group=world)
found["dependent"] = tl.fit(torch.cat([X, 2 * X], 1)[own], y[own], group=world).dependent
sources = [iter([(X[own], y[own])]), tl.Condensed().add(X[own], y[own]), [(X[own], y[own])]]
mixed, once = tl.fit(sources[rank], group=world), tl.fit(iter([(X[own], y[own])]), group=world)
found["once"] = [*mixed.coef, *mixed.stderr, *once.coef, *once.stderr]
model = tl.LinearModel(1, random=rank > 0)
tl.train(model, X[own], y[own], lr=0.01, epochs=100, group=world)
batched = tl.train(tl.LinearModel(1), X[own], y[own], lr=0.01, epochs=50, batch_size=3, group=world)
offset_by = lambda gap: lambda h, y: ((h - y - gap) ** 2).mean()
found["same cost"] = tl.fit(X[own], y[own], cost=offset_by(1), group=world).coef[0]
def refusing():
    raise type("Special", (tl.InputError,), {})("not today")
    yield
attempts = {
    "diverged": lambda: tl.train(tl.LinearModel(1), X[own], y[own], lr=0.17, epochs=9, group=world),
    "gone": lambda: mixed.inference(robust="HC1"),
    "unlike": lambda: tl.fit(X[own], y[own], l2=rank, group=world),
    "cost": lambda: tl.fit(X[own], y[own], cost=offset_by(rank), group=world),
    "bad": lambda: tl.fit(X[own] / (rank != 2), y[own], group=world),
    "own kind": lambda: tl.fit(refusing() if rank == 2 else iter([]), group=world),
    "killed": lambda: os._exit(0) if rank == 2 else tl.fit(X[own], y[own], group=world),
}
for name, attempt in attempts.items():
    try:
        attempt()
    except tl.LinregError as error:
        found[name] = str(error)
if rank == 0:
    found["numbers"] = [*result.coef, *result.stderr, model.weight.item()]
    print(json.dumps(found | {"batched": [len(batched), batched.final_cost]}), flush=True)
os._exit(0)
"""


def test_fit_and_train_over_a_group(write, port):
    out, err, _ = finish(torchrun(*port, "--nproc-per-node", 3, write(FROM_PYTHON, "job.py")))
    assert out, err
    found = json.loads(out)
    assert found["numbers"] == pytest.approx([1670 / 129, 1.125589, 17.380132])
    assert found["once"] == pytest.approx([1670 / 129, 1.125589] * 2)
    assert "needs the rows again" in found["gone"]
    assert found["dependent"] == ["x0", "x1"]
    assert found["batched"] == pytest.approx([150, 3.3], abs=0.3)
    assert "stable below 0.1674" in found["diverged"]
    assert "different l2" in found["unlike"]
    assert "different cost" in found["cost"]
    assert found["same cost"] == pytest.approx(1670 / 129)
    assert "rank 2" in found["bad"]
    assert "not today" in found["own kind"]
    assert "Another rank has stopped" in found["killed"]
