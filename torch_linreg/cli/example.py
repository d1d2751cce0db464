"""Work through the eight houses, for the example command."""

import torch

from ..costs import analytic_gradients, cost
from ..fitting.fit import fit
from ..houses import load_houses
from ..model import LinearModel
from ..support.text import Grid
from ..training.train import train
from .console import show

LEARNING_RATE = 0.01
STEPS = 100
NEW_AREA = 2.8


def run_example() -> None:
    X, y = load_houses()
    show('Eight houses, from Bharathi Kannan\'s "A Visual Intro to Linear Regression Math".')
    show("Area is in 1000 m² and price in $10,000.\n")

    model = LinearModel(1)
    history = train(model, X, y, lr=LEARNING_RATE, epochs=STEPS)
    w = history.parameters["weight"].ravel()
    b = history.parameters["bias"].ravel()
    costs = [*history.cost, history.final_cost]
    path = [[str(i), f"{w[i]:.6f}", f"{b[i]:.6f}", f"{costs[i]:.6f}"] for i in (0, 1, 2, 10, STEPS)]
    title = f"1. Train: w ← w − α ∂Cost/∂w and b ← b − α ∂Cost/∂b, with α = {LEARNING_RATE}"
    show(Grid(["step", "w", "b", "Cost"], path, title))

    by_autograd = torch.autograd.grad(cost(model(X), y), list(model.parameters()))
    pairs = zip("wb", by_autograd, analytic_gradients(model, X, y), strict=True)
    gradients = [
        [f"∂Cost/∂{name}", f"{automatic.item():.12f}", f"{formula.item():.12f}"]
        for name, automatic, formula in pairs
        if formula is not None
    ]
    show("")
    show(Grid(["", "autograd", "formula"], gradients, f"2. Check the gradients at step {STEPS}"))

    exact = fit(X, y)
    new_house = torch.tensor([[NEW_AREA]], dtype=torch.float64)
    models = {f"train, {STEPS} steps": model, f"fit, {exact.steps} steps": exact.model}
    prices = [
        [name, *(f"{p.item():.6f}" for p in m.parameters()), f"${m(new_house).item() * 1e4:,.2f}"]
        for name, m in models.items()
    ]
    show("")
    show(Grid(["", "w", "b", "price"], prices, f"3. Predict the price for an area of {NEW_AREA}"))
    show(
        f"\nThe gradients are not yet zero, so {STEPS} steps have not converged. fit runs the same "
        "loop\nwith a better step, and reaches the minimum. Next, try your own table:\n"
        "    torch-linreg fit TABLE --target COLUMN"
    )
