"""Files that released versions wrote must open, whole, for ever. Never write them again.

format-2.json holds what that release printed and predicted from each model.
"""

import json
import pickle
import shutil

import numpy as np
import pytest
import safetensors
import stored
import torch

import torch_linreg as tl

RELEASED = json.loads((stored.FOLDER / "format-2.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("name", stored.MODELS)
def test_a_model_of_format_2_says_and_predicts_what_it_did(name, saved_again, tmp_path):
    then = RELEASED[name]
    model = tl.load(stored.FOLDER / f"format-2-{name}.safetensors")
    if saved_again:
        model.save(tmp_path / "again")
        model = tl.load(tmp_path / "again")
    assert str(model).splitlines() == then["summary"]
    assert model.to_csv().splitlines() == then["csv"]

    now = model.predict(stored.table(3, first=60), 0.9 if then["upper"] else None)
    if then["probabilities"]:
        assert now.prediction.tolist() == then["prediction"]
    else:
        np.testing.assert_allclose(now.prediction, then["prediction"], rtol=1e-12)
    assert len(now.notices) == then["notices"]
    if then["upper"]:
        np.testing.assert_allclose(now.upper, then["upper"], rtol=1e-12)
    for label, probabilities in (then["probabilities"] or {}).items():
        np.testing.assert_allclose(now.probabilities[label], probabilities, rtol=1e-12)


def test_a_model_of_format_2_still_knows_its_dependency():
    model = tl.load(stored.FOLDER / "format-2-dependent.safetensors")
    broken = model.predictor(np.array([[1, 2, 3.0], [1, 2, 4.0]])).is_broken
    assert broken.tolist() == [False, True]


def test_a_checkpoint_of_format_2_resumes_adam_in_mid_epoch(tmp_path):
    path = shutil.copy(stored.FOLDER / "checkpoint-2-adam.safetensors", tmp_path)
    resumed = stored.adam_network()
    unbroken = stored.adam_network()
    steps = []
    history = stored.adam_run(resumed, checkpoint=path, progress=lambda n, _: steps.append(n))
    np.testing.assert_allclose(history.cost, stored.adam_run(unbroken).cost, rtol=1e-12)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=1e-12, atol=0)
    assert steps == list(range(12, 21))


def layout(path):
    """Every key of a file's description, by its path, and the name and type of every tensor."""

    def keys(value, above):
        if isinstance(value, list):
            return {key for item in value for key in keys(item, above)}
        if not isinstance(value, dict) or above == "/derived":  # whose keys are the user's names
            return {above}
        return {key for name, item in value.items() for key in keys(item, f"{above}/{name}")}

    with safetensors.safe_open(path, "np") as file:
        tensors = {f"{name} {file.get_tensor(name).dtype}" for name in file.keys()}  # noqa: SIM118
        return keys(json.loads(file.metadata()["description"]), "") | tensors


@pytest.mark.parametrize("name", stored.MODELS)
def test_the_layout_changes_only_with_the_version(name, tmp_path):
    options, rows = stored.MODELS[name]
    tl.fit_table(stored.table(rows), **options).save(tmp_path / "new")
    released = layout(stored.FOLDER / f"format-2-{name}.safetensors")
    added_in_3 = {key.replace("/levels", "/missing") for key in released} | {"/weights_are"}
    assert layout(tmp_path / "new") == released | added_in_3


def test_pickles_of_the_release_that_wrote_format_2():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 3))
    y = X @ [1, 2, 3] + rng.normal(size=40)
    rows, dependent, tuned = (
        pickle.loads((stored.FOLDER / f"{name}.pickle").read_bytes())
        for name in ("condensed-2", "regressor-2-dependent", "regressor-2-path")
    )
    expected = tl.fit(X, y).predict(X)
    np.testing.assert_allclose(tl.fit(rows).predict(X), expected)
    np.testing.assert_allclose(dependent.predict(np.c_[X, X[:, 0]]), expected)
    with pytest.warns(UserWarning, match="break a dependency"):
        dependent.predict(np.c_[X, X[:, 1]])
    np.testing.assert_allclose(tuned.predict(X), X @ tuned.coef_ + tuned.intercept_)
    assert tuned.l1_ in tuned.path_.l1
