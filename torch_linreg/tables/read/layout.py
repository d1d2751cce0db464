"""Find the header on a sheet or in a file."""

from collections.abc import Sequence
from itertools import pairwise

from .table import looks_numeric

HEAD_ROWS = 100  # how far down the header may be


def find_header(head: Sequence[Sequence[str]]) -> int:
    """Which of the first rows is the header. Those above it are titles, notes or blank."""
    filled = [(i, [cell for cell in row if cell.strip()]) for i, row in enumerate(head)]
    filled = [(i, cells) for i, cells in filled if cells]
    widest = max((len(cells) for _, cells in filled), default=0)
    for (i, cells), (_, following) in pairwise(filled):
        beside_an_index = len(cells) == len(head[i]) - 1 and not head[i][0].strip()
        title = len(cells) == 1 and widest > 1
        above_names = len(cells) < len(following) and not any(map(looks_numeric, following))
        if beside_an_index or not (title or above_names):
            return i
    return filled[-1][0] if filled else 0
