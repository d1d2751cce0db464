"""Find the level of a cell whose spelling was lost on its way into a typed column."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...support.text import listed
from ..cells.plain import plain_numbers
from ..cells.values import Labels, as_text, is_numeric, read_labels, simplest
from ..read.store import Store
from ..read.table import Table, shown
from .features import Categorical
from .spellings import MISSING, NULLED


@dataclass
class Respelling:
    """pandas.read_csv turns the level None into a null, and the level 3.10 into the number 3.1."""

    null: str = ""  # the level that a null stands for
    numbers: dict[str, str] = field(default_factory=dict)  # and those that numbers stand for
    notices: Sequence[str] = ()

    def labels(self, column: pa.ChunkedArray) -> Labels:
        spellings, indices = read_labels(column, self.null)
        known = self.numbers if self.numbers and is_numeric(simplest(column)) else {}
        return Labels([known.get(spelling, spelling) for spelling in spellings], indices)


def respelling(feature: Categorical, name: str, table: Table, batches: Store) -> Respelling:
    """Refuses a cell that could stand for more than one of the feature's levels."""

    def only(levels: list[str], what: str, row: int, advice: str) -> str:
        if len(levels) > 1:
            choices = listed(["blank" if level == MISSING else shown(level) for level in levels])
            cause = f"{what} could be any of the fitted levels {choices}"
            raise table.error(row, name, f"{cause}. Pass the file, or {advice}.")
        return levels[0]

    by_number = _by_number(feature.levels)
    found = Respelling()
    first_null = None
    spelled_out = False
    nulled = [level for level in feature.levels if level in NULLED and table.from_pandas]
    for start, batch in batches if nulled or by_number else ():
        cells = simplest(batch[name])
        spellings, indices = read_labels(batch[name])
        spelled_out |= not NULLED.isdisjoint(spellings)
        if first_null is None and pc.any(nulls := cells.is_null(nan_is_null=True)).as_py():
            first_null = start + int(np.argmax(nulls))
        for at, number in enumerate(spellings if is_numeric(cells) else ()):
            if len(levels := by_number.get(number, [])):
                row = start + int(np.argmax(indices == at))
                found.numbers[number] = only(levels, number, row, "read the column as text")

    if nulled and first_null is not None and not spelled_out:
        advice = "read it with keep_default_na=False, so that a blank is '' and text stays text"
        levels = nulled + [MISSING] * (MISSING in feature.levels)
        found.null = only(levels, "a null, as pandas reads such cells,", first_null, advice)
        found.notices = [f"Took the nulls in {name!r} for the level {found.null!r}."]
    return found


def _by_number(levels: list[str]) -> dict[str, list[str]]:
    """The levels that are numbers, by how a typed column writes them, where that is not enough."""
    alike = defaultdict[str, list[str]](list)
    for level in levels:
        if level[-1].isdigit() and (number := plain_numbers(pa.array([level]))):
            alike[as_text(number)[0].as_py()].append(level)
    return {number: found for number, found in alike.items() if found != [number]}
