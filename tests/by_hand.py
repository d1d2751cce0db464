"""The usual PyTorch loop, to compare with."""

import torch


def by_hand(model, batches, cost, optimiser, epochs):
    losses = []
    for _ in range(epochs):
        for X, y in batches:
            optimiser.zero_grad()
            loss = cost(model(X), y)
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
    return losses


def assert_same_values(model, other, tolerance=0.0):
    states = (each.state_dict() for each in (model, other))
    torch.testing.assert_close(*states, rtol=tolerance, atol=tolerance, check_device=False)
