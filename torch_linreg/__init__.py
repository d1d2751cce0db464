"""Linear regression in PyTorch: one short SGD loop on autograd, run to the exact answer.

Read model.py, costs.py and loop.py. The names in __init__.pyi load on first use, so that the
command's --help does not wait for torch.
"""

import lazy_loader

__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)
_NEED_AN_EXTRA = "LinearRegressor", "LinearClassifier"
__all__ = [name for name in __all__ if name not in _NEED_AN_EXTRA]
__dir__ = __all__.copy
