"""Fits with many classes or columns, which form no Hessian, against Newton's method by hand."""

import os
import signal
import threading
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax
from second_device import pretend
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import torch_linreg as tl


def activations(rng, rows, columns, classes, dtype="f4"):
    """Columns that are correlated, offset and in different units, and classes of unequal sizes."""
    y = np.r_[np.arange(classes).repeat(5), rng.zipf(1.3, rows - 5 * classes) % classes]
    hidden = rng.normal(size=(classes, columns))[y] * 2 / columns**0.5
    hidden += rng.normal(size=(rows, columns))
    mixing = np.eye(columns) + rng.normal(size=(columns, 3)) @ rng.normal(size=(3, columns)) / 3
    X = (hidden @ mixing + 4) * rng.lognormal(0, 1, columns)
    return X.astype(dtype), y


def cost_of(theta, X, y, l2, weights=None):
    h = theta[:, 0] + X.astype(float) @ theta[:, 1:].T
    each = logsumexp(h, axis=1) - h[np.arange(len(y)), y]
    return np.average(each, weights=weights) + l2 / 2 * (theta[:, 1:] ** 2).sum()


def theta_of(result):
    return np.c_[result.intercept, result.coef]


def minimum_near(result, X, y, l2, weights=None):
    """Polish by Newton's method, whose end does not depend on its start."""
    theta = theta_of(result)
    k, p = theta.shape
    centre = np.r_[0, X.astype(float).mean(axis=0)]
    A = np.c_[np.ones(len(X)), X] - centre
    theta[:, 0] += theta @ centre
    v = np.full(len(y), 1 / len(y)) if weights is None else weights / weights.sum()
    ridge = np.tile(np.r_[0, np.full(p - 1, l2)], k)
    for _ in range(5):
        P = softmax(A @ theta.T, axis=1)
        gradient = (((P - np.eye(k)[y]).T * v) @ A).ravel() + ridge * theta.ravel()
        B = (P[:, :, None] * A[:, None]).reshape(len(A), -1)
        H = np.diag(ridge) - (B.T * v) @ B
        for a in range(k):
            H[a * p : (a + 1) * p, a * p : (a + 1) * p] += (A.T * (v * P[:, a])) @ A
        flat = (ridge[:p] == 0) * H.diagonal()[:p]
        H += np.kron(np.ones((k, k)), np.diag(flat))
        theta -= np.linalg.solve(H, gradient).reshape(k, p)
    theta[:, 0] -= theta @ centre
    return theta


@pytest.fixture
def beyond_a_hessian(limits):
    limits(hessian_size=150, few_coefficients=50, small_problem=2**12)


@pytest.mark.parametrize("dtype", ["f4", "f8", "f2"])
@pytest.mark.parametrize("l2", [0.0, 1e-5, 1e-2])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_cost_is_within_tol_of_its_minimum(rng, device, beyond_a_hessian, dtype, l2, weighted):
    X, y = activations(rng, 3000, 12, 20, dtype)
    weights = rng.integers(0, 4, len(y)) + (np.arange(len(y)) < 100) if weighted else None
    options = {"cost": "softmax", "l2": l2, "weights": weights, "device": device}
    result = tl.fit(X, y, **options)
    least = cost_of(minimum_near(result, X, y, l2, weights), X, y, l2, weights)
    reached = cost_of(theta_of(result), X, y, l2, weights)
    assert -1e-14 <= reached / least - 1 <= 1e-8
    assert result.history.final_cost == pytest.approx(reached, rel=1e-12)
    assert result.evidence.of_cost
    assert result.evidence.error <= result.evidence.tolerance == 1e-8
    for tol in 0.1, 1e-4, 1e-12:
        other = tl.fit(X, y, tol=tol, **options)
        assert cost_of(theta_of(other), X, y, l2, weights) / least - 1 <= tol
        assert not l2 or (other.steps < result.steps) == (tol > 1e-8)


@pytest.mark.parametrize(
    ("rows", "columns", "classes", "l2"),
    [(250, 60, 9, 4e-3), (100, 400, 3, 1e-2), (4000, 3, 100, 0), (6000, 40, 12, 1e-4)],
)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_sizes_that_could_have_a_hessian_get_its_digits(
    rng, device, rows, columns, classes, l2, dtype
):
    X, y = activations(rng, rows, columns, classes, dtype)
    result = tl.fit(X, y, cost="softmax", l2=l2, device=device)
    expected = minimum_near(result, X, y, l2)
    expected -= expected[0] if not l2 else 0
    assert not result.evidence.of_cost
    effects = np.abs(expected[:, 1:] * X.std(axis=0))
    assert_allclose(
        result.coef * X.std(axis=0), expected[:, 1:] * X.std(axis=0), 1e-9, 1e-10 * effects.max()
    )


def test_digits_agree_with_scikit_learn():
    X, y = load_digits(return_X_y=True)
    peer = LogisticRegression(C=0.01, solver="newton-cholesky", tol=1e-13).fit(X, y)
    result = tl.fit(X, y, cost="softmax", l2=100 / len(y))
    assert_allclose(result.coef, peer.coef_, rtol=1e-7, atol=1e-10)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_cost_of_ones_own_with_many_classes(rng, device, beyond_a_hessian, smoothing):
    X, y = activations(rng, 1500, 6, 60)
    cost = torch.nn.CrossEntropyLoss(label_smoothing=smoothing)
    own = tl.fit(X, y, cost=cost, l2=1e-3, device=device)
    shares = np.eye(60)[y] * (1 - smoothing) + smoothing / 60
    built_in = tl.fit(X, shares, cost="softmax", l2=1e-3, tol=1e-12)
    assert own.history.final_cost == pytest.approx(built_in.history.final_cost, rel=1e-8)


@pytest.mark.parametrize("l2", [0, 1e-3])
def test_l1_with_many_classes_meets_its_conditions(rng, device, beyond_a_hessian, l2):
    X, y = activations(rng, 2000, 10, 20, "f8")
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    result = tl.fit(X, y, cost="softmax", l1=2e-3, l2=l2, device=device)
    gradient = (result.predict(X) - np.eye(20)[y]).T @ X / len(y) + l2 * result.coef
    used = result.coef != 0
    assert 10 < used.sum() < 150
    assert abs(gradient[used] + 2e-3 * np.sign(result.coef[used])).max() < 2e-5
    assert abs(gradient[~used]).max() < 2e-3 + 2e-5


@pytest.mark.parametrize("huge", [False, True])
@pytest.mark.parametrize("cost", ["softmax", F.cross_entropy])
@pytest.mark.parametrize("kind", ["all", "one class", "a level"])
def test_separated_classes_are_named(rng, limits, huge, cost, kind):
    if huge:
        limits(hessian_size=150)
    y = rng.integers(20, size=3000)
    X = rng.normal(size=(3000, 12))
    if kind == "all":
        X += 20 * rng.normal(size=(20, 12))[y]
    elif kind == "one class":
        X[y == 3, 5] += 12
    else:  # no row of this level is in class 3
        X[:, 5] = (rng.random(3000) < 0.2) & (y != 3)
    with pytest.raises(tl.NoMinimumError, match="x" if kind == "all" else "(by|of) 'x5'"):
        tl.fit(X, y, cost=cost)
    assert tl.fit(X, y, cost=cost, l2=1e-3).converged


def test_the_classifier_falls_back_on_a_penalty(rng, beyond_a_hessian):
    X, y = activations(rng, 400, 40, 20)
    assert tl.LinearClassifier().fit(X, y).l2_ == 1 / 400


def test_statistics_say_why_they_are_missing(rng, beyond_a_hessian):
    X, y = activations(rng, 3000, 12, 20)
    result = tl.fit(X, y, cost="softmax")
    assert np.isnan(result.stderr).all()
    assert "formed for at most 150 coefficients, and there are 260" in str(result)
    assert result.measures["accuracy"] == pytest.approx((result.classify(X) == y).mean())
    assert result.history.parameters == {}
    assert len(result.history.cost) == result.steps


def test_errors_are_found_when_read(rng):
    from statsmodels.api import MNLogit, add_constant

    X = rng.normal(size=(2000, 2))
    y = rng.integers(20, size=2000)
    peer = MNLogit(y, add_constant(X)).fit(disp=0)
    assert_allclose(tl.fit(X, y, cost="softmax").stderr[1:], peer.bse[1:].T, rtol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "classes", "most"),
    [((20_000, 3), 100, 120), ((2000, 600), 30, 150), ((5000, 3), 1000, 120)],
)
def test_memory_does_not_grow_with_the_square_of_the_classes(rng, shape, classes, most):
    """NumPy's allocations are traced. In the first, the rows' curvatures would take 1,600 MB."""
    X, y = activations(rng, *shape, classes)
    tracemalloc.start()
    try:
        tl.fit(X, y, cost="softmax", l2=1e-3)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < most * 2**20


def test_too_few_steps_say_what_to_try(rng, beyond_a_hessian):
    X, y = activations(rng, 3000, 12, 20)
    with pytest.raises(tl.ConvergenceError, match=r"out of steps after 9 .*Raise max_steps or tol"):
        tl.fit(X, y, cost="softmax", l2=1e-3, max_steps=9)


@pytest.mark.parametrize("tol", [0, -1, 1, "small", np.nan])
def test_a_bad_tol(tol):
    with pytest.raises(tl.InputError, match="tol is"):
        tl.fit([1, 2, 3], [1, 2, 4], tol=tol)


def test_ctrl_c_leaves_no_thread_and_no_setting_behind(rng):
    X, y = activations(rng, 20_000, 60, 40)
    before = threading.active_count(), torch.get_num_threads()
    passes = []

    def interrupt(done, total):
        passes.append(done == total)
        if sum(passes) == 10 and done < total:
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        tl.fit(X, y, cost="softmax", l2=1e-3, progress=interrupt)
    assert (threading.active_count(), torch.get_num_threads()) == before


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_long_fit_shows_its_progress_in_a_terminal(rng, monkeypatch, capsys, is_terminal):
    monkeypatch.setattr("torch_linreg.support.progress.QUIET_SECONDS", 0)
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    tl.fit(*activations(rng, 20_000, 60, 40), cost="softmax", l2=1e-3)
    out, err = capsys.readouterr()
    assert not out
    assert "to reach 1e-10" in err if is_terminal else not err


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch with no GPU")
def test_on_a_gpu_the_host_waits_once_a_step_and_the_rows_stay_narrow(rng, beyond_a_hessian):
    from counting import Work

    X, y = activations(rng, 20_000, 100, 20)

    def work(steps):
        with pretend() as gpu, Work() as counted:
            data = torch.tensor(X).cuda(), torch.tensor(y).cuda()
            tl.fit(*data, cost="softmax", l2=1e-4, max_steps=steps, allow_unconverged=True)
        return np.array([gpu.syncs.total(), counted.traffic])

    waits, moved = (work(22) - work(12)) / 10
    assert waits == 1
    assert moved < 12 * X.nbytes


def test_autocast_does_not_reach_the_products(rng, device, beyond_a_hessian):
    X, y = activations(rng, 3000, 12, 20)
    options = {"cost": "softmax", "l2": 1e-3, "device": device}
    with torch.autocast("cpu"):
        found = tl.fit(X, y, **options)
    assert_allclose(found.coef, tl.fit(X, y, **options).coef, rtol=1e-12)


@pytest.mark.parametrize("tol", [None, 1e-6])
def test_a_kink_is_not_taken_for_the_minimum(rng, limits, tol):
    X = rng.normal(size=(400, 30))
    y = np.sign(X[:, 0] + rng.normal(size=400))
    options = {"cost": lambda h, y: (1 - y * h).clamp(min=0).mean(), "l2": 0.01}
    least = tl.fit(X, y, **options).history.final_cost
    limits(few_coefficients=10)
    assert tl.fit(X, y, tol=tol, **options).history.final_cost <= least * (1 + (tol or 1e-12))
    limits(hessian_size=20)
    found = tl.fit(X, y, tol=tol, allow_unconverged=True, **options)
    assert not found.converged or found.history.final_cost <= least * (1 + (tol or 1e-8))


@pytest.mark.parametrize("tol", [1e-2, 1e-3])
def test_a_pause_in_the_gains_is_not_taken_for_the_minimum(rng, tol):
    y = rng.integers(20, size=2000)
    X = rng.normal(size=(20, 30))[y] + rng.normal(size=(2000, 30))
    reached = tl.fit(X - X.mean(axis=1, keepdims=True), y, cost="softmax", l1=1e-3)
    X += 100 * rng.normal(size=(2000, 1))
    options = {"tol": tol, "max_steps": 100, "allow_unconverged": True}
    found = tl.fit(X, y, cost="softmax", l1=1e-3, **options)
    assert not found.converged or found.history.final_cost < 1.5 * reached.history.final_cost


@pytest.mark.parametrize("seed", range(4))
def test_a_straight_stretch_is_not_taken_for_separation(limits, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(2000, 210))
    y = 1e4 * (X[:, :50].sum(axis=1) + rng.normal(size=2000))
    found = tl.fit(X, y, cost=torch.nn.HuberLoss(delta=1000.0))
    limits(few_coefficients=300)
    assert_allclose(found.coef, tl.fit(X, y, cost="huber:1000").coef, rtol=1e-7, atol=1e-5)


@pytest.mark.parametrize("tol", [None, 1e-4])
@pytest.mark.parametrize(("classes", "columns"), [(2, 250), (50, 5)])
def test_a_level_of_few_rows_that_separates_them(rng, classes, columns, tol):
    X = rng.normal(size=(5000, columns)).astype("f4")
    y = rng.integers(classes, size=5000)
    X[:, 2] = np.isin(np.arange(5000), np.flatnonzero(y == 1)[:2])
    with pytest.raises(tl.NoMinimumError, match="'x2'"):
        tl.fit(X, y, cost="softmax" if classes > 2 else "logistic", tol=tol)


def partly_separated(rng, kind, rows, columns, classes):
    X = rng.normal(size=(rows, columns))
    y = rng.integers(classes, size=rows)
    few = np.isin(np.arange(rows), np.flatnonzero(y == 1)[:3])
    if kind == "a difference":
        X[:, 2] = X[:, 3] + few
    elif kind == "the reference level":
        level = rng.integers(5, size=rows)
        level[(level == 0) & (y == 1)] = 1
        X[:, :4] = level[:, None] == np.arange(1, 5)
    elif kind == "every column":
        X[:, 2] = few
        X = X @ np.linalg.qr(rng.normal(size=(columns, columns))).Q
    else:
        X[:, 0] += 12 * (y < classes // 2)
    return X, y


PARTLY = ["a difference", "the reference level", "every column", "two groups of classes"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", PARTLY)
def test_a_partial_separation_is_named_beyond_a_hessian(rng, kind):
    X, y = partly_separated(rng, kind, 20_000, 110, 100)
    with pytest.raises(tl.NoMinimumError, match="'x[23]'" if kind == "a difference" else "'x"):
        tl.fit(X, y, cost="softmax")


@pytest.mark.parametrize("kind", PARTLY[:3])
@pytest.mark.parametrize("cost", ["softmax", F.cross_entropy])
def test_a_partial_separation_with_weights_and_some_columns_held(rng, device, limits, kind, cost):
    limits(hessian_size=255)
    X, y = partly_separated(rng, kind, 4000, 12, 20)
    X = np.c_[X, rng.normal(size=4000)]
    options = {"cost": cost, "weights": rng.uniform(0.5, 2, 4000), "device": device}
    with pytest.raises(tl.NoMinimumError):
        tl.fit(X, y, l2=np.r_[np.zeros(12), 0.1], **options)
    assert tl.fit(X, y, l2=1e-4, **options).converged


def test_saturated_predictions_are_not_taken_for_separation(rng, beyond_a_hessian):
    X = rng.standard_t(3, size=(5000, 8))
    y = (2 * X @ rng.normal(size=(8, 20)) + rng.gumbel(size=(5000, 20))).argmax(axis=1)
    result = tl.fit(X, y, cost="softmax")
    assert (result.predict(X) < 1e-8).mean() > 0.1
    least = cost_of(minimum_near(result, X, y, 0), X, y, 0)
    assert result.history.final_cost == pytest.approx(least, rel=1e-8)
