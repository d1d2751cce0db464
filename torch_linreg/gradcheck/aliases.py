"""Let a parameter that was set aside, as in `list(module.parameters())`, move with the module's."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..errors import InputError
from ..support.compat import in_a_function


class Aliases(TorchFunctionMode):
    """Gives each of torch's functions the stand-in for any original that it is called on."""

    def __init__(self, stand_ins: dict[int, Tensor]) -> None:  # by the original's id
        super().__init__()
        self.stand_ins = stand_ins

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = {name: self._replaced(value) for name, value in (kwargs or {}).items()}
        return func(*map(self._replaced, args), **keywords)

    def _replaced(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._replaced, value))
        if id(value) not in self.stand_ins:
            return value
        if in_a_function():  # whose inputs are settled by now
            raise InputError(
                "An autograd.Function is given a parameter that was set aside earlier, out of the "
                "check's reach. Read the parameter from its module in each call."
            )
        return self.stand_ins[id(value)]
