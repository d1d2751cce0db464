"""A table's folds and holdout follow its groups, its time, its copies and its classes."""

import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from launching import finish, torchrun
from numpy.testing import assert_allclose
from oracles import assert_same_report

import torch_linreg as tl


def subjects(rng, jitter, columns=80):
    """Sixty subjects of five rows, in no order, with a target of noise."""
    who = rng.permutation(300) % 60
    values = rng.normal(size=(60, columns + 1))[who] + jitter * rng.normal(size=(300, columns + 1))
    table = pd.DataFrame(values, columns=[*(f"x{at}" for at in range(columns)), "y"])
    return table.assign(subject=who)


def held_out(table, source, folder, target="y", **options):
    result = tl.fit_table(source, target, diagnostics=folder / "rows.csv", **options)
    return result, table.drop(pd.read_csv(folder / "rows.csv").row - 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cluster": "subject"}, "whole groups of 'subject'"),
        ({"holdout_by": "subject", "categorical": "subject"}, "whole groups of 'subject'"),
        ({"holdout_by": "subject"}, "blocks in the order of 'subject'"),
        ({"time": "subject"}, "blocks in the order of 'subject'"),
        ({"folds": "subject"}, "the values of 'subject'"),
    ],
)
def test_near_copies_of_a_subject_that_is_named(rng, as_source, options, words):
    table = subjects(rng, 0.01)
    result = tl.fit_table(as_source(table), "y", l2="cv", **options)
    assert result.fit.path.error.min() > 0.6 * table.y.var()
    assert f"The folds are {words}." in str(result)
    assert_allclose(
        result.fit.path.error, tl.fit_table(table, "y", l2="cv", **options).fit.path.error
    )


def test_blocks_of_time_are_fifths_of_the_rows_fitted(panel):
    table = panel.sample(frac=1, random_state=0)
    found = tl.fit_table(table, formula="y ~ x", l2="cv", time="year", holdout=0.25)
    past = table[table.year < 2015].assign(block=lambda rows: (rows.year - 2000) // 3)
    expected = tl.fit_table(past, formula="y ~ x", l2="cv", folds="block")
    assert found.holdout.chosen == "'year' from 2015 on"
    assert_allclose(found.fit.path.error, expected.fit.path.error)


def test_copies_stay_together_whatever_their_ids(rng, as_source, tmp_path):
    table = subjects(rng, 0).assign(name=[f"row {at}" for at in range(300)])
    options = {"drop": "subject", "l2": "cv", "holdout": 0.2}
    result, rest = held_out(table, as_source(table), tmp_path, **options)
    assert list(rest.groupby("subject").size()) == [5] * 12
    assert result.fit.path.error.min() > 0.6 * table.y.var()
    assert "with the copies of a row together" in str(result)
    assert_allclose(result.fit.path.error, tl.fit_table(table, "y", **options).fit.path.error)
    assert set(held_out(table, table, tmp_path, seed=1, **options)[1].index) != set(rest.index)


def test_a_measured_target_shows_copies_among_levels(rng, tmp_path):
    once = pd.DataFrame({"k": rng.choice(list("abc"), 100), "y": rng.normal(size=100)})
    table = pd.concat([once, once], ignore_index=True)
    _, rest = held_out(table, table, tmp_path, holdout=0.3)
    assert list(rest.groupby("y").size()) == [2] * 30


def test_rows_that_repeat_by_chance_are_spread(rng, tmp_path):
    table = pd.DataFrame({"k": rng.choice(list("ab"), 800), "x": rng.integers(0, 2, 800)})
    table["y"] = rng.integers(0, 2, 800)
    result, rest = held_out(table, table, tmp_path, holdout=0.25, l2="cv")
    assert len(rest) == 200
    assert rest.value_counts().between(10, 40).sum() == 8
    assert "copies" not in str(result)


def test_a_holdout_takes_whole_clusters_unless_they_are_features(panel, tmp_path):
    options = {"target": None, "cluster": "firm", "holdout": 0.2}
    _, rest = held_out(panel, panel, tmp_path, formula="y ~ x", **options)
    assert list(rest.groupby("firm").size()) == [20] * 6
    known, _ = held_out(panel, panel, tmp_path, formula="y ~ x + firm", **options)
    assert (known.holdout.chosen, known.holdout.unseen) == ("at random", 0)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"cluster": "pair"}, {"time": "t"}], ids=str)
def test_two_positives_are_never_in_one_fold(rng, options):
    table = {"x": rng.normal(size=100), "t": np.arange(100), "pair": np.arange(100) // 2}
    for seed in range(4):
        table["y"] = np.where(np.isin(table["t"], [seed, seed + 7]), "yes", "no")
        asked = {"cost": "logistic", "l2": "cv", "folds": 2, "seed": seed}
        result = tl.fit_table(table, formula="y ~ x", **asked, **options)
        assert np.isfinite(result.fit.path.error).all()


def test_more_groups_than_are_counted(rng, as_source, limits):
    limits(counted_groups=7)
    table = subjects(rng, 0)
    for options in {"cluster": "subject"}, {"drop": "subject"}:
        found = tl.fit_table(as_source(table), "y", l2="cv", **options).fit.path.error
        assert found.min() > 0.6 * table.y.var()
        assert_allclose(found, tl.fit_table(table, "y", l2="cv", **options).fit.path.error)


@pytest.mark.parametrize("first", [10**18, 2**63 - 5])
@pytest.mark.parametrize("stored", ["text", "frame", "lists", "decimals"])
def test_long_ids_are_distinct(rng, write, first, stored):
    short = {"x": rng.normal(size=50), "y": rng.normal(size=50), "id": np.arange(50) % 10}
    long = short | {"id": [first + int(at) for at in short["id"]]}
    if stored == "decimals":
        long["id"] = pa.array(map(Decimal, long["id"]), pa.decimal128(20, 0))
    elif stored != "lists":
        long = pd.DataFrame(long)
        long = write(long.to_csv(index=False)) if stored == "text" else long

    def fitted(table, **options):
        return tl.fit_table(table, formula="y ~ x", **options)

    for options in {"folds": "id"}, {"holdout_by": "id"}, {"time": "id"}:
        errors = [fitted(each, l2="cv", **options).fit.path.error for each in (long, short)]
        assert_allclose(*errors)
    assert fitted(long, holdout_by="id").holdout.chosen == f"'id' from {first + 8} on"
    assert fitted(long, holdout_by="id", categorical="id").holdout.rows == 10
    assert_allclose(fitted(long, cluster="id").fit.stderr, fitted(short, cluster="id").fit.stderr)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        ["--formula", "I(y > 0) ~ x0 + x1", "--cost", "logistic", "--l2", "cv", "--holdout", 0.2],
        ["--formula", "y ~ x0 + x1", "--time", "subject", "--hac", 3],
    ],
)
def test_on_two_ranks(rng, command, port, tmp_path, options):
    table = subjects(rng, 0, columns=2)
    for number, (start, end) in enumerate([(0, 100), (100, 106), (106, None)]):
        table[start:end].to_csv(tmp_path / f"{number}.csv", index=False)
    fit = ["fit", tmp_path, "--json", *options]
    out, err, code = finish(torchrun(*port, "--nproc-per-node", 2, "-m", "torch_linreg", *fit))
    assert code == 0, err
    found, expected = json.loads(out), command(*fit).json
    if path := expected.pop("path"):
        assert_allclose(found["path"]["error"], path["error"])
    assert_same_report({key: found[key] for key in expected}, expected, 1e-6)


def test_one_group_makes_no_folds(panel):
    with pytest.raises(tl.InputError, match=r"two folds or more.*whole groups of 'one'"):
        tl.fit_table(panel.assign(one=1), formula="y ~ x", l2="cv", cluster="one")


def test_folds_divide_the_clusters_that_are_features(panel):
    clustered, plain = (
        tl.fit_table(panel, formula="y ~ x + firm", l2="cv", **options)
        for options in ({"cluster": "firm"}, {})
    )
    assert_allclose(clustered.fit.path.error, plain.fit.path.error)


@pytest.mark.slow
@pytest.mark.parametrize("cost", ["logistic", "poisson"])
def test_a_random_holdout_leaves_two_positives_to_the_fit(rng, as_source, tmp_path, cost):
    table = pd.DataFrame({"x": rng.normal(size=300), "y": 1 * (np.arange(300) % 200 == 70)})
    for seed in range(4):
        _, rest = held_out(table, as_source(table), tmp_path, cost=cost, holdout=0.5, seed=seed)
        assert len(rest) >= 148
        assert not rest.y.any()
