"""What `fit --json` prints."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from ..stats.joint import JointTest
from ..support.tensors import Floats
from ..tables.describing import column_tests, seen_once, text_columns
from ..tables.options import Recipe
from ..tables.result import TableFit


def as_json(result: TableFit, recipe: Recipe, tests: dict[str, JointTest]) -> dict[str, Any]:
    fit = result.fit
    table = result.fit.inference()
    known = 1.0 if result.at_fit else math.nan

    def by_class(values: Any) -> Any:
        return dict(zip(fit.targets, values, strict=True)) if fit.targets else values

    def by_term(values: Floats) -> Any:
        each = [dict(zip(fit.names, row, strict=True)) for row in np.atleast_2d(values).tolist()]
        return by_class(each if fit.targets else each[0])

    report: dict[str, Any] = {
        "target": result.model.target,
        "formula": recipe.formula,
        "rows_used": result.rows_used,
        "rows_dropped": result.rows_dropped,
        "missing": result.missing,
        "converged": result.converged,
        "steps": len(result.history),
        "device": str(fit.device),
        "intercept": by_class(result.model.intercept),
        "coefficients": result.model.coefficients,
    }
    for key in ("stderr", "t", "p", "lower", "upper"):
        values = getattr(table, key) * known
        first = int(fit.has_intercept)
        report[f"intercept_{key}"] = by_class(values[..., 0].tolist()) if first else None
        report[key] = by_term(values[..., first:])
    path = fit.path and {
        k: np.asarray(v).tolist() for k, v in vars(fit.path).items() if k != "coef"
    }
    tests = column_tests(result.model, fit, None) | tests
    levels = {
        name: {
            "reference": column.levels[0] if column.reference else None,
            "rows": dict(zip(column.levels, column.counts, strict=True)),
        }
        for name, column in text_columns(result.model).items()
    }
    return report | {
        "cost": str(fit.cost),
        "classes": result.model.classes,
        "l1": fit.l1,
        "l2": fit.l2,
        "path": path,
        "measures": {name: value * known for name, value in fit.measures.items()},
        "weights_are": fit.weights_are,
        "robust": recipe.robust,
        "errors": fit.variances.chosen.name,
        "r2": result.r2,
        "adjusted_r2": np.max(fit.adjusted_r2) * known,
        "residual_sd": np.max(fit.residual_sd) * known,
        "f": np.max(table.f) * known,
        "f_p": np.max(table.f_p) * known,
        "log_likelihood": fit.log_likelihood * known,
        "aic": fit.aic * known,
        "bic": fit.bic * known,
        "tests": {name: asdict(test) for name, test in tests.items() if result.at_fit},
        "levels": levels,
        "seen_once": seen_once(result.model),
        "diagnostics": asdict(result.diagnostics) if result.diagnostics and result.at_fit else None,
        "degrees_of_freedom": fit.degrees_of_freedom,
        "condition_number": fit.condition_number,
        "vif": dict(zip(fit.names, fit.vif.tolist(), strict=True)),
        "dependent": fit.dependent,
        "holdout": result.holdout and asdict(result.holdout),
        "notices": result.caveats,
    }
