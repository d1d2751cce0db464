"""Linear regression in PyTorch: one short SGD loop on autograd, run to the exact answer.

Names load on first use, so that the command's --help does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .costs import analytic_gradients as analytic_gradients
    from .costs import cost as cost
    from .errors import ConvergenceError as ConvergenceError
    from .errors import DeviceError as DeviceError
    from .errors import DivergenceError as DivergenceError
    from .errors import InputError as InputError
    from .errors import LinregError as LinregError
    from .errors import OutOfMemoryError as OutOfMemoryError
    from .estimator import LinearRegressor as LinearRegressor
    from .fitting.fit import fit as fit
    from .fitting.result import Fit as Fit
    from .gradcheck.checking import assert_gradients as assert_gradients
    from .gradcheck.checking import check_gradients as check_gradients
    from .gradcheck.checking import check_module as check_module
    from .history import History as History
    from .houses import load_houses as load_houses
    from .model import LinearModel as LinearModel
    from .tables.fitting import TableFit as TableFit
    from .tables.fitting import fit_table as fit_table
    from .tables.model import TableModel as TableModel
    from .tables.saving import load as load
    from .training.train import train as train

_MODULES = {
    "ConvergenceError": "errors",
    "DeviceError": "errors",
    "DivergenceError": "errors",
    "InputError": "errors",
    "LinregError": "errors",
    "OutOfMemoryError": "errors",
    "LinearRegressor": "estimator",
    "fit": "fitting.fit",
    "assert_gradients": "gradcheck.checking",
    "check_gradients": "gradcheck.checking",
    "check_module": "gradcheck.checking",
    "History": "history",
    "load_houses": "houses",
    "LinearModel": "model",
    "analytic_gradients": "costs",
    "cost": "costs",
    "Fit": "fitting.result",
    "TableFit": "tables.fitting",
    "fit_table": "tables.fitting",
    "TableModel": "tables.model",
    "load": "tables.saving",
    "train": "training.train",
}
__all__ = [name for name in _MODULES if name != "LinearRegressor"]  # which needs an extra


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted(__all__)
