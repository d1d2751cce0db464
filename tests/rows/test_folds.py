"""The folds that `fit` makes for itself: copies stay together, and classes are shared out."""

import json
import pickle

import numpy as np
import pytest
import torch
from launching import finish, torchrun
from numpy.testing import assert_allclose

import torch_linreg as tl


def in_batches(X, y, size=32):
    return [(X[at : at + size], y[at : at + size]) for at in range(0, len(y), size)]


@pytest.fixture(params=["continuous", "flags"])
def noise(request, rng):
    """Sixty rows, three times each in no order, whose target the columns cannot predict."""
    X, y = rng.normal(size=(60, 80)), rng.normal(size=60)
    if request.param == "flags":
        X, y = 1.0 * (X > 0), np.sign(y)
    rows = rng.permutation(180) % 60
    return X[rows], y[rows]


def test_copies_do_not_predict_one_another(noise, device):
    X, y = noise
    leaking = tl.fit(X, y, l2="cv", folds=np.arange(180) % 5)
    result = tl.fit(X, y, l2="cv", device=device)
    assert leaking.path.error.min() < 0.2 * y.var() < 0.7 * y.var() < result.path.error.min()
    assert "with the copies of a row together" in str(result)
    assert_allclose(tl.LinearRegressor(l2="cv").fit(X, y).path_.error, result.path.error)


@pytest.mark.parametrize("source", [list, iter])
def test_nor_in_batches(noise, source):
    X, y = noise
    whole = tl.fit(X, y, l2="cv")
    assert_allclose(tl.fit(source(in_batches(X, y)), l2="cv").path.error, whole.path.error)


def test_nor_beyond_the_rows_that_are_remembered(noise, limits):
    limits(remembered_rows=20)
    X, y = noise
    assert tl.fit(iter(in_batches(X, y)), l2="cv").path.error.min() > 0.7 * y.var()


def test_an_oversampled_class_stays_in_its_folds(rng):
    X, y = rng.normal(size=(105, 20)), np.arange(105) < 5
    rows = rng.permutation(np.r_[np.arange(100) % 5, 5:105])
    found = tl.LinearClassifier(l2="cv").fit(X[rows], y[rows])
    assert found.path_.error.min() > 0.6  # a coin has 0.69, and folds that leak about 0.1


@pytest.mark.parametrize("kind", ["counts", "no noise", "of one level", "many levels", "zeros"])
def test_rows_that_repeat_by_chance_are_spread(rng, kind):
    X = rng.integers(0, 3, (600, 3)) * 0.1
    y = rng.poisson(2, 600) * 1.0
    if kind == "no noise":
        y = X.sum(axis=1)
    if kind == "of one level":
        X, y = rng.normal(size=(30, 20))[rng.integers(0, 30, 600)], 1.0 * (y > 1)
    if kind == "many levels":
        X, y = np.eye(200)[np.arange(600) % 200], 1.0 * (y > 1)
    if kind == "zeros":
        y = rng.gamma(2, size=600) * (y == 0)
    found = tl.fit(X, y, l2="cv")
    # A faint noise makes every row differ, and changes nothing else.
    apart = tl.fit(X + 1e-12 * rng.normal(size=X.shape), y, l2="cv")
    assert_allclose(found.path.error[:20], apart.path.error[:20], rtol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("cost", ["logistic", "softmax", "poisson"])
def test_two_positives_are_never_in_one_fold(cost):
    for seed in range(6):
        rng = np.random.default_rng(seed)
        X, y = rng.normal(size=(100, 1)), 1 * (rng.permutation(100) < 2)
        given = (X, y) if seed % 2 else (in_batches(X, y),)
        result = tl.fit(*given, cost=cost, l2="cv", folds=2)
        assert np.isfinite(result.path.error).all()
        assert "dealt from each class in turn" in str(result)


def test_classes_are_shared_out_under_a_users_cost_and_with_several_targets(rng):
    X, Y = rng.normal(size=(40, 1)), np.zeros((40, 2))
    Y[[0, 3], 0] = Y[[3, 4], 1] = Y[10:30, 0] = 1
    own = torch.nn.functional.binary_cross_entropy_with_logits
    assert tl.fit(X, Y, cost="logistic", l2="cv", folds=2).converged
    result = tl.fit(in_batches(X, Y[:, 1]), cost=lambda h, y: own(h, y), l2="cv", folds=2)
    assert_allclose(pickle.loads(pickle.dumps(result)).coef, result.coef)


@pytest.mark.parametrize("first", [10**18, 2**63 - 2])
def test_long_ids_are_distinct_labels(rng, first):
    X, y = rng.normal(size=(40, 2)), rng.normal(size=40)
    found = tl.fit(X, y, l2="cv", folds=[first + row % 4 for row in range(40)])
    assert_allclose(found.path.error, tl.fit(X, y, l2="cv", folds=np.arange(40) % 4).path.error)


ON_RANKS = """
import json, numpy as np, torch.distributed as dist, torch_linreg as tl

dist.init_process_group("gloo")
rank, world, rng = dist.get_rank(), dist.group.WORLD, np.random.default_rng(0)
X, y = rng.normal(size=(60, 80)), rng.normal(size=60)
order = np.random.default_rng(rank).permutation(60)
copied = tl.fit(X[order], y[order], l2="cv", group=world)
rare = tl.fit(X[rank::2, :1], np.arange(30) == 7, cost="logistic", l2="cv", folds=2, group=world)
if rank == 0:
    print(json.dumps([copied.path.error.min() / y.var(), rare.converged]))
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_copies_and_a_rare_class_on_two_ranks(port, write):
    out, err, code = finish(torchrun(*port, "--nproc-per-node", 2, write(ON_RANKS, "job.py")))
    assert code == 0, err
    error, converged = json.loads(out)
    assert error > 0.7
    assert converged
