"""The keywords of `train`, checked."""

from dataclasses import dataclass
from typing import Any

from ..errors import InputError
from ..steps import Schedule, Step, require_step, sgd
from ..support.devices import Device
from ..support.files import PathLike
from ..support.options import require_count


@dataclass(frozen=True)
class Settings:
    step: Step
    epochs: int
    batch_size: int | None
    patience: int | None
    seed: int
    device: Device | None
    checkpoint: PathLike | None

    def __post_init__(self) -> None:
        require_count(self.epochs, "epochs", least=0)
        require_count(self.seed, "seed", least=0)
        for name in "batch_size", "patience":
            if (value := getattr(self, name)) is not None:
                require_count(value, name)

    @property
    def short_seed(self) -> int:
        """A generator takes 64 bits, and each rank adds its number."""
        return int(self.seed) % 2**62

    def summary(self) -> dict[str, Any]:
        """What all ranks must agree on, beside the model and the step."""
        counts = {"epochs": self.epochs, "batch size": self.batch_size, "patience": self.patience}
        return counts | {"seed": self.seed, "checkpoint": self.checkpoint is not None}


def step_from(lr: float | Schedule | None, momentum: float, step: Step | None) -> Step:
    if step is None and lr is not None:
        return sgd(lr, momentum)
    if step is None:
        raise InputError("There is no learning rate. Give lr=0.01, say, or step=tl.adam(0.001).")
    if lr is not None or momentum:
        raise InputError(
            "A step has its own lr and momentum, so they have no use beside it. Give them to the "
            "step alone, as in step=tl.sgd(0.01, momentum=0.9)."
        )
    require_step(step)
    return step
