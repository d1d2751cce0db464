"""What `train` asks of a source of batches."""

from collections.abc import Iterator
from typing import Any, Protocol

from ...support.tensors import Batch
from .feeding import Feed, Pair


class Supply(Protocol):
    """One rank's batches. Ranks take the same number of steps, with None for no rows."""

    first: Pair | None  # a batch as it was given, unless this rank has none
    batch_size: int  # as far as that batch shows
    steps: int | None  # in an epoch, if that is known

    @property
    def state(self) -> Any:
        """What `resume` needs to make this epoch again."""

    def connect(self, feed: Feed, copy: bool) -> None:
        """Before any of the below. With `copy`, the model may change a batch in place."""

    def avoid_a_lone_row(self) -> None:
        """No epoch may end with a batch of one row."""

    def epoch(self, number: int, skip: int) -> Iterator[Batch | None]:
        """An epoch's batches, but for the first `skip`."""

    def resume(self, state: Any, number: int, skip: int) -> None:
        """Get ready for that call of `epoch`. It may draw on the random state."""

    def in_order(self) -> Iterator[Batch]:
        """All this rank's rows, for scoring. It changes no later epoch."""
