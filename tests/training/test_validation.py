import copy

import numpy as np
import pandas as pd
import pytest
import torch
from by_hand import assert_same_values
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torch_linreg as tl


@pytest.fixture
def task():
    """A network with room to learn the noise, 24 rows for it, and 37 held out."""
    torch.manual_seed(0)
    X = torch.randn(61, 3)
    y = X[:, 0] + torch.randn(61)
    layers = nn.Linear(3, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1)
    return nn.Sequential(*layers), (X[:24], y[:24]), (X[24:], y[24:])


def cost_on(model, rows):
    return tl.cost(copy.deepcopy(model).cpu().eval()(rows[0]), rows[1]).item()


FORMS = {
    "tensors": lambda X, y: (X, y),
    "numpy in a list": lambda X, y: [X.double().numpy(), y.double().numpy()],
    "lists": lambda X, y: (X.tolist(), y.tolist()),
    "dataset": TensorDataset,
    "loader": lambda X, y: DataLoader(TensorDataset(X, y), 5, shuffle=True),
    "two batches": lambda X, y: [(X[:2], y[:2]), (X[2:], y[2:])],
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_validation_is_scored_in_eval_mode_and_leaves_the_run_alone(task, form):
    (model, seen, unseen), expected = task, []
    twin, settings = copy.deepcopy(model), {"lr": 0.02, "epochs": 4, "batch_size": 8}
    history = tl.train(model, *seen, validation=form(*unseen), **settings)
    other = tl.train(
        twin, *seen, on_epoch=lambda m, _: expected.append(cost_on(m, unseen)), **settings
    )
    np.testing.assert_allclose(history.validation, expected, rtol=1e-5)
    assert_same_values(model, twin)
    assert len(other.validation) == 0


@pytest.mark.parametrize(("epochs", "patience"), [(500, 1), (500, 7), (40, 500)])
def test_patience_stops_and_restores_the_best(task, device, epochs, patience):
    (model, seen, unseen), kept = task, []
    history = tl.train(
        model,
        *seen,
        step=tl.adam(0.02),
        epochs=epochs,
        validation=unseen,
        patience=patience,
        on_epoch=lambda m, _: kept.append({k: v.clone() for k, v in m.state_dict().items()}),
        device=device,
    )
    best = history.validation.argmin()
    assert 0 < best < len(history) - 1 == min(best + patience, epochs - 1)
    torch.testing.assert_close(dict(model.state_dict()), kept[best], rtol=0, atol=0)
    assert history.final_cost == pytest.approx(cost_on(model, seen))
    assert history.parameters["0.bias"][-1].tolist() == model[0].bias.tolist()


@pytest.mark.parametrize("stop", [True, np.True_, torch.tensor(True)])
def test_on_epoch_sees_the_run_so_far_and_can_stop_it(task, stop):
    (model, seen, unseen), told = task, []

    def on_epoch(model, history):
        path = history.parameters["0.bias"]
        told.append((len(history), len(history.validation), model.training))
        assert (len(path), path[-1].tolist()) == (len(history) + 1, model[0].bias.tolist())
        return stop if len(told) == 3 else [None, 17][len(told) - 1]

    tl.train(model, *seen, lr=0.01, epochs=9, batch_size=12, validation=unseen, on_epoch=on_epoch)
    assert (told, model.training) == ([(2, 1, False), (4, 2, False), (6, 3, False)], True)


def test_on_epoch_can_unfreeze_a_layer(task):
    model, seen, _ = task
    model[0].requires_grad_(False)
    history = tl.train(
        model, *seen, lr=0.1, epochs=3, on_epoch=lambda m, h: m[0].requires_grad_(len(h) == 2)
    )
    assert np.diff(history.parameters["0.weight"], axis=0).any(axis=(1, 2)).tolist() == [0, 0, 1]


def test_an_overflow_after_the_best_epoch_is_an_error_that_keeps_the_best():
    model, houses = tl.LinearModel(1), tl.load_houses()
    with pytest.raises(tl.DivergenceError, match="overflow"):
        tl.train(
            model,
            *houses,
            lr=lambda t: 0.01 if t < 100 else 1e99,
            epochs=200,
            validation=houses,
            patience=50,
        )
    assert round(model.weight.item(), 6) == 17.380132


X, Y = np.eye(3), np.ones(3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"patience": 3}, "Give validation"),
        ({"patience": 0, "validation": (X, Y)}, "patience is 0"),
        ({"validation": (X[:, :2], Y)}, "validation data.*3 columns"),
        ({"validation": (X, Y[:2])}, "validation data: X has 3 rows"),
        ({"validation": (X[:0], Y[:0])}, "validation data.*empty"),
        ({"validation": (X, Y * np.nan)}, "validation data: y has NaN"),
        ({"validation": [(X, Y * np.nan)]}, "validation data.*y has NaN"),
        ({"validation": iter([(X, Y)])}, "validation data.*only once"),
        ({"validation": 0.2}, r"validation data.*\(X, y\)"),
        ({"validation": (pd.DataFrame(X, columns=list("cba")), Y)}, "in that order"),
        ({"on_epoch": "print"}, "on_epoch"),
    ],
)
def test_bad_settings_are_refused_before_the_first_step(settings, message):
    model = tl.LinearModel(3)
    with pytest.raises(tl.InputError, match=message):
        tl.train(model, pd.DataFrame(X, columns=list("abc")), Y, lr=0.1, epochs=1, **settings)
    assert not model.weight.any()


def test_ctrl_c_leaves_the_best_too(task):
    (model, seen, unseen), runs = task, []

    def on_epoch(_, history):
        if len(history) == 60:
            runs.append(history)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tl.train(model, *seen, lr=0.1, epochs=99, validation=unseen, patience=99, on_epoch=on_epoch)
    assert cost_on(model, unseen) == pytest.approx(runs[0].validation.min())
    assert runs[0].validation.argmin() < 59


def test_a_generator_that_validation_shares_is_left_alone(task):
    model, seen, unseen = task

    def costs(validated):
        options = {"batch_size": 8, "shuffle": True, "generator": torch.Generator().manual_seed(0)}
        loader, held_out = (DataLoader(TensorDataset(*rows), **options) for rows in (seen, unseen))
        validation = held_out if validated else None
        return tl.train(copy.deepcopy(model), loader, lr=0.01, epochs=3, validation=validation).cost

    assert np.array_equal(costs(True), costs(False))


def test_a_source_that_is_its_own_iterator_can_also_be_the_validation(task):
    class Rewinding:
        def __iter__(self):
            self.left = [seen, unseen]
            return self

        def __next__(self):
            if not self.left:
                raise StopIteration
            return self.left.pop()

    (model, seen, unseen), source = task, Rewinding()
    assert len(tl.train(model, source, lr=0.01, epochs=3, validation=source)) == 6
