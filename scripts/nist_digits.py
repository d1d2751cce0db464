"""Correct digits on NIST's linear regression sets, beside statsmodels and scikit-learn.

python scripts/nist_digits.py FOLDER

FOLDER holds one CSV per set, with the target in `y`, and certified.json (see docs/accuracy.md).
"""

import argparse
import json
from pathlib import Path

import mpmath
import numpy as np
import pandas as pd
import statsmodels.api as sm
from sklearn.linear_model import LinearRegression

import torch_linreg as tl
from torch_linreg.support.tensors import Floats

mpmath.mp.dps = 80


def digits(found: Floats, certified: list[str]) -> str:
    """Those of the worst entry, from 0 to 15. Where the certified value is 0, decimal places."""
    pairs = zip(found, map(mpmath.mpf, certified), strict=True)
    worst = max(abs(mpmath.mpf(value) - true) / (abs(true) or 1) for value, true in pairs)
    return f"{float(np.clip(-float(mpmath.log10(worst)), 0, 15)):.1f}"


def exact_solution(A: Floats, y: Floats) -> Floats:
    matrix = mpmath.matrix(A.tolist())
    return np.array(mpmath.lu_solve(matrix.T * matrix, matrix.T * mpmath.matrix(y)), dtype=float)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    print(
        "| Set | Ceiling | torch_linreg | statsmodels (QR) | scikit-learn "
        "| Errors: torch_linreg | Errors: statsmodels |\n" + "| --- " * 7 + "|"
    )
    for name, truth in json.loads((folder / "certified.json").read_text()).items():
        table = pd.read_csv(folder / f"{name}.csv", dtype=str).map(float)
        y, X, intercept = table.pop("y").to_numpy(), table.to_numpy(), truth["intercept"]
        X = X ** np.arange(1, truth["degree"] + 1) if truth["degree"] else X
        A = sm.add_constant(X) if intercept else X
        ours = tl.fit(X, y, intercept=intercept).inference()
        theirs = sm.OLS(y, A).fit(method="qr")
        learn = LinearRegression(fit_intercept=intercept).fit(X, y)
        learned = np.append([learn.intercept_] * intercept, learn.coef_)
        answers = exact_solution(A, y), ours.estimate, theirs.params, learned
        cells = [digits(answer, truth["coef"]) for answer in answers]
        cells += [digits(errors, truth["stderr"]) for errors in (ours.stderr, theirs.bse)]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
