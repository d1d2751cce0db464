import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from torch import nn

import torch_linreg as tl
from torch_linreg import plots

X, y = tl.load_houses()


def test_residual_bars_join_each_point_to_the_line():
    figure = plots.plot_fit(tl.fit(X, y).model, pd.DataFrame({"<b>": X[:, 0]}), y)
    bars = figure.data[0].y.reshape(8, 3)
    assert_allclose(bars[:, :2], np.c_[y, 1670 / 129 * X + 5251 / 258])
    assert "<" not in figure.layout.xaxis.title.text


def test_the_path_lies_on_the_surface_at_the_costs_of_the_run():
    history = tl.train(tl.LinearModel(1), X, y, lr=0.01, epochs=30)
    surface, path = plots.plot_surface(X, y, history).data
    assert_allclose(path.z[:-1], history.cost)
    assert_allclose(plots.plot_cost(history).data[0].y[:-1], history.cost)
    assert surface.z[3, 7] == pytest.approx(tl.cost(surface.x[7] * X + surface.y[3], y).item())


def test_rates_include_one_that_diverges():
    slow, wild = plots.plot_rates(X, y, [0.01, 0.18]).data
    assert slow.y[-1] < slow.y[0] == wild.y[0] < wild.y[-1]
    assert "diverges" in wild.name


def test_snapshots_run_from_the_start_to_the_best_fit():
    start, midway, best = (trace.y for trace in plots.plot_snapshots(X, y).data[1::3])
    assert_allclose(start, 25)
    assert_allclose(best[0], 1670 / 129 * 2.5 + 5251 / 258)
    assert ((start < midway) & (midway < best)).all()


def test_several_features_are_refused():
    with pytest.raises(tl.InputError, match="one feature"):
        plots.plot_snapshots(np.eye(8), y)


def test_drawing_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    plots.plot_fit(model, X, y)
    assert model.training
    assert not model[1].running_mean.any()


def test_the_cost_figure_has_validation_at_each_epochs_end():
    X, y = tl.load_houses()
    history = tl.train(
        tl.LinearModel(1), X[:6], y[:6], lr=0.01, epochs=3, batch_size=3, validation=(X[6:], y[6:])
    )
    training, validation = plots.plot_cost(pickle.loads(pickle.dumps(history))).data
    assert (training.name, validation.name) == ("training", "validation")
    assert (list(training.x), list(validation.x)) == ([0, 1, 2, 3, 4, 5], [2, 4, 6])
    assert_allclose([*training.y, *validation.y], [*history.cost, *history.validation])
    (named,) = plots.plot_cost({"<b>": pickle.loads(pickle.dumps(tl.fit(X, y).history))}).data
    assert (named.name, named.y[-1]) == ("&#60;b&#62;", tl.fit(X, y).history.final_cost)


def test_the_path_of_a_cross_validation(rng):
    X = rng.normal(size=(60, 3))
    result = tl.fit(X, np.c_[X[:, 0], X[:, 1]] + rng.normal(size=(60, 2)), l1="cv")
    figure = plots.plot_path(result, target=1)
    _, error, largest, *others = figure.data
    assert np.array_equal(error.y, result.path.error[1])
    assert (largest.name, len(others)) == ("x1", 2)
    assert figure.layout.shapes[0].x0 == result.l1[1]
    with pytest.raises(tl.InputError, match="no path"):
        plots.plot_path(tl.fit(X, X[:, 0]))
