"""Score check_gradients beside torch.autograd.gradcheck, in both its modes, on the hard cases.

python scripts/score_gradcheck.py
"""

import sys
import time
import warnings
from functools import partial

import torch
from gradient_cases import RIGHT, WRONG, Case, with_backward

import torch_linreg as tl

SEEDS = range(3)
MAX_JACOBIAN = 10_000  # inputs; beyond this gradcheck's slow mode takes minutes


def ours(case: Case, inputs: list[torch.Tensor]) -> bool | None:
    report = tl.check_gradients(case.fn, inputs, case.formula)
    return {"ok": True, "wrong": False}.get(report.status)


def gradcheck(case: Case, inputs: list[torch.Tensor], fast: bool) -> bool | None:
    """With its defaults. It takes no formula, so one is wrapped as a backward."""
    if not fast and inputs[0].numel() > MAX_JACOBIAN:
        return None
    formula = case.formula
    fn = with_backward(case.fn, lambda g, *x: g * formula(*x)) if formula else case.fn
    try:
        return torch.autograd.gradcheck(fn, inputs, fast_mode=fast, raise_exception=False)
    except RuntimeError:
        return False


def main() -> None:
    warnings.simplefilter("ignore")
    # To word a failure, fast mode builds the whole Jacobian: 80 GB for the large cases.
    sys.modules["torch.autograd.gradcheck"]._run_slow_mode_and_get_error = lambda *_: ""
    checkers = {
        "`check_gradients`": ours,
        "`gradcheck`": partial(gradcheck, fast=False),
        "`gradcheck`, fast mode": partial(gradcheck, fast=True),
    }
    print("| Checker | Right ones rejected | Wrong ones passed | No verdict | Seconds |")
    print("| --- " * 5 + "|")
    for name, passes in checkers.items():
        start = time.perf_counter()
        right, wrong = (
            [passes(case, case.inputs(seed)) for case in cases.values() for seed in SEEDS]
            for cases in (RIGHT, WRONG)
        )
        print(
            f"| {name} | {right.count(False)} of {len(right)} | {wrong.count(True)} of "
            f"{len(wrong)} | {(right + wrong).count(None)} | {time.perf_counter() - start:.1f} |"
        )


if __name__ == "__main__":
    main()
