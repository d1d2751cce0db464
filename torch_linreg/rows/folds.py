"""Which fold of a cross-validation each row is in. A fold is known by a whole number."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..errors import InputError, bad_option, option, require_count
from ..support.limits import LIMITS
from ..support.ranks import Ranks
from ..support.tensors import Batch, Floats, rows_at, to_floats, to_numpy
from .copies import Frequencies, Hashed, Keys, row_keys, sample_size

Folds: TypeAlias = NDArray[np.int64]
Split: TypeAlias = tuple[NDArray[np.bool_], NDArray[np.bool_]]  # the rows to fit, and to hold out
Places: TypeAlias = NDArray[np.intp]
Strata: TypeAlias = Callable[[Floats], Keys]  # from y to the classes that folds must share

GAPS = "nan", "NaT", "None", "<NA>"  # as they print
MAX_FOLDS = 1000  # each has its own sums and its own path
HASHED = 2**16  # numbers at a time


class Folding:
    """This gives folds to the rows of `fit`: by their labels, by a splitter, or by dealing them."""

    def __init__(self, folds: Any, strata: Strata | None, ranks: Ranks, once: bool) -> None:
        """Rows that are read only `once` need no record of their folds."""
        self.count = 0
        self.labelled: Folds | None = None
        self.is_loo = isinstance(folds, str) and folds == "loo"
        self.splitter = folds if _splits_rows(folds) else None
        if self.is_loo or self.splitter:
            if ranks.size > 1:
                raise bad_option(
                    "folds", "not for several ranks", "Give a count, or one label per row"
                )
        elif isinstance(folds, str):
            raise bad_option("folds", repr(folds), "Use 'loo', a count, labels or a splitter")
        elif isinstance(folds, Integral) or not np.ndim(folds):
            require_count(folds, "folds", least=2)
            self.count = int(folds)
            require_few(self.count)
        else:
            self.labelled = _of_labels(folds.cpu() if isinstance(folds, Tensor) else folds)
        self.dealer = Dealer(self.count, strata, ranks)
        self.record = None if once else array("h")

    def describe(self) -> str:
        """Say how the folds were made, once the rows have been read. All ranks must ask."""
        own = len(self.dealer.turns) > 1, self.dealer.found_copies
        by_class, with_copies = map(any, zip(*self.dealer.ranks.gather(own), strict=True))
        if self.is_loo:
            return "single rows"
        if not self.count:
            return "those that were given"
        return how_dealt(by_class, with_copies)

    def of_all(self, rows: Batch, X: Any, y: Any) -> tuple[Folds | None, list[Split] | None]:
        """Return folds, or else splits that do not make any. X and y are as they were given."""
        self.require_rows(len(rows.X))
        if self.splitter:
            splits = splits_of(self.splitter, X, y)
            held_out = np.array([inside for _, inside in splits])
            is_each_once = (held_out.sum(axis=0) == 1).all()
            if is_each_once and all((training != inside).all() for training, inside in splits):
                return held_out.argmax(axis=0), None
            return None, splits
        if not self.count:
            return self.labelled, None
        if self.dealer.ranks.size > 1:
            return self.of(0, rows), None
        return self.dealer.deal(rows, is_all=True), None

    def of(self, start: int, rows: Batch) -> Folds:
        """Return the folds of the batch that begins at row `start`, the same at every reading."""
        end = start + len(rows.X)
        if self.labelled is not None:
            if end > len(self.labelled):
                self.require_rows(end)
            return self.labelled[start:end]
        if self.record is None:
            return self.dealer.deal(rows, is_all=False)
        if end > len(self.record):
            self.record.frombytes(bytes(2 * (end - len(self.record))))
            self.record[start:end] = array("h", self.dealer.deal(rows, is_all=False).tolist())
        return np.array(self.record[start:end], dtype=np.int64)

    def require_rows(self, rows: int) -> None:
        if self.labelled is not None and len(self.labelled) != rows:
            raise InputError(
                f"folds has {len(self.labelled):,} labels, but {rows:,} rows were read. Give one "
                "label per row, or a count such as 5."
            )


class Dealer:
    """A dealer gives each class's rows to the folds in turn, and a copy to its original's fold.

    A row whose copies could not find it, because it is on another rank or too many have been
    remembered, goes to the fold of its hash. So do they.
    """

    def __init__(self, count: int, strata: Strata | None, ranks: Ranks) -> None:
        self.count = count
        self.strata = strata
        self.ranks = ranks
        self.rows = 0
        self.turns = Counter[int]()  # by class
        self.remembered: dict[int, int] = {}  # folds, by the hash of the row
        self.frequencies: Frequencies | None = None
        self.found_copies = False

    def deal(self, rows: Batch, is_all: bool) -> Folds:
        """Return the folds of the next rows. Those of weight zero take no turn."""
        folds = np.zeros(len(rows.X), np.int64)
        at = np.arange(len(folds))
        if rows.weights is not None:
            at = np.flatnonzero(to_numpy(rows.weights))
        y = _taken(rows.y, at)
        classes = self.strata(y) if self.strata else np.zeros(len(y), np.int64)
        if is_all and not _may_repeat(rows, at, y):
            folds[at] = self._in_turn(classes)
        else:
            folds[at] = self._with_copies(rows, at, classes, is_all)
        return folds

    def _with_copies(self, rows: Batch, at: Places, classes: Keys, is_all: bool) -> Folds:
        self._sample(rows, at)
        keys = np.concatenate([row_keys(part) for part in _values(rows, at)])
        distinct, first, original = np.unique(keys, return_index=True, return_inverse=True)
        known = np.full(len(distinct), -1)
        if self.remembered:
            known[:] = [self.remembered.get(key, -1) for key in distinct.tolist()]

        # Each distinct row has a fold already, or takes a turn, or goes by its hash.
        is_new = known < 0
        is_full = self.ranks.size > 1 or len(self.remembered) >= LIMITS.remembered_rows
        leading = self._leading(classes)[first] if is_full else np.ones(len(first), bool)
        in_doubt = ~is_new | ~leading | (np.bincount(original) > 1)
        together = np.zeros(len(distinct), bool)
        together[in_doubt] = self._beyond_chance(rows, at[first[in_doubt]])
        by_hash = is_new & ~leading & together
        known[by_hash] = distinct[by_hash] % self.count

        # A repeat that chance could have made takes a turn of its own.
        repeats = ~is_new[original] | (first[original] != np.arange(len(keys)))
        is_a_copy = repeats & together[original]
        takes_a_turn = ~is_a_copy & ~by_hash[original]
        folds = np.zeros(len(keys), np.int64)
        folds[takes_a_turn] = self._in_turn(classes[takes_a_turn])
        known = np.where(known < 0, folds[first], known)
        if not is_all:
            kept = is_new & leading
            self.remembered.update(zip(distinct[kept].tolist(), known[kept].tolist(), strict=True))
        self.found_copies |= bool(is_a_copy.any())
        return np.where(takes_a_turn, folds, known[original])

    def _in_turn(self, classes: Keys) -> Folds:
        folds = np.empty(len(classes), np.int64)
        for each, at in _by_class(classes):
            folds[at] = dealt(self.turns[each], len(at), self.count, each) + self.ranks.index
            self.turns[each] += len(at)
        return folds % self.count

    def _leading(self, classes: Keys) -> NDArray[np.bool_]:
        """Mark the first two rows of each class. Hashes could put both in one fold."""
        found = np.zeros(len(classes), bool)
        if self.strata:
            for each, at in _by_class(classes):
                found[at[: max(2 - self.turns[each], 0)]] = True
        return found

    def _sample(self, rows: Batch, at: Places) -> None:
        """Fill the sample from the first batches, with rows from all over each."""
        self.rows += len(at)
        earlier = self.frequencies and self.frequencies.sample
        room = sample_size(rows.X.shape[1] + 1) - (len(earlier.keys) if earlier else 0)
        if room:
            chosen = np.random.default_rng(0).choice(at, min(room, len(at)), replace=False)
            sample = Hashed.of(np.concatenate(list(_values(rows, np.sort(chosen)))))
            self.frequencies = Frequencies(earlier.merge(sample) if earlier else sample)

    def _beyond_chance(self, rows: Batch, at: Places) -> NDArray[np.bool_]:
        assert self.frequencies
        parts = _values(rows, np.sort(at))
        found = [self.frequencies.beyond_chance(part, self.rows) for part in parts]
        return np.concatenate([np.zeros(0, bool), *found])[at.argsort().argsort()]


def how_dealt(by_class: bool, with_copies: bool) -> str:
    words = "dealt from each class in turn" if by_class else "dealt row by row"
    return f"{words}, with the copies of a row together" if with_copies else words


def dealt(start: int, rows: int, count: int, seed: int = 0) -> Folds:
    """Deal every `count` rows in a row one to each fold, so that sorted rows are shared evenly.

    Each round begins at a fold of its own, so that no cycle in the rows stays in step.
    """
    rounds, places = np.divmod(np.arange(start, start + rows), count)
    mixed = (rounds.astype(np.uint64) + np.uint64(seed % 2**63)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0x2545F4914F6CDD1D)
    return np.asarray((places + (mixed >> np.uint64(33)).astype(np.int64)) % count)


def numbered(labels: Iterable[object]) -> Folds:
    """Number labels by their text alone, so that batches and ranks agree without meeting."""
    digests = (hashlib.blake2b(str(label).encode(), digest_size=7).digest() for label in labels)
    return np.array([int.from_bytes(digest) for digest in digests], dtype=np.int64)


def require_few(count: int) -> None:
    if count > MAX_FOLDS:
        raise InputError(
            f"There are {count:,} folds, and the limit is {MAX_FOLDS:,}. Give {option('folds')} "
            "fewer, with several groups to a label."
        )


def _splits_rows(folds: Any) -> bool:
    """Recognise a splitter of scikit-learn's, or the pairs that one gives."""
    if isinstance(folds, list | tuple):
        return bool(folds) and isinstance(folds[0], tuple | list) and all(map(np.ndim, folds[0]))
    return hasattr(folds, "get_n_splits") or isinstance(folds, Iterator)


def splits_of(splitter: Any, X: Any, y: Any) -> list[Split]:
    """Mark the rows of each pair of places, of which the first are to be fitted."""
    if isinstance(X, Tensor):  # which may be on a GPU
        X = np.zeros((len(X), 1))
    y = to_floats(y) if isinstance(y, Tensor) else y
    splits = []
    try:
        for pair in splitter.split(X, y) if hasattr(splitter, "split") else splitter:
            training, held_out = np.zeros((2, len(y)), bool)
            training[np.asarray(pair[0])] = held_out[np.asarray(pair[1])] = True
            if np.count_nonzero(training | held_out) < sum(map(_count_of, pair)):
                raise ValueError("a split has a row twice, or on both sides")
            splits.append((training, held_out))
            if len(splits) > MAX_FOLDS:
                break
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(
            f"folds cannot split these {len(y):,} rows: {str(error).rstrip('.')}. For groups, give "
            "their labels as folds, or to an estimator as fit(X, y, groups=...)."
        ) from error
    if len(splits) > MAX_FOLDS:
        raise bad_option("folds", f"over {MAX_FOLDS:,} splits", "Give fewer, or for a ridge 'loo'")
    if not splits or not all(training.any() for training, _ in splits):
        raise bad_option("folds", "a splitter that leaves no rows to fit", "Give another")
    return splits


def _count_of(places: Any) -> int:
    given = np.asarray(places)
    return int(given.sum()) if given.dtype == bool else len(given)


def _by_class(classes: Keys) -> Iterator[tuple[int, Places]]:
    if not classes.any():
        yield 0, np.arange(len(classes))
        return
    order = np.argsort(classes, kind="stable")
    for at in np.split(order, np.flatnonzero(np.diff(classes[order])) + 1):
        if len(at):
            yield int(classes[at[0]]), at


def _may_repeat(rows: Batch, at: Places, y: Floats) -> bool:
    """Look at the target and then at a few columns, which as a rule spares a reading of X."""
    targets = np.sort(y[:, 0])
    tied = targets[1:][targets[1:] == targets[:-1]]
    if not len(tied):
        return False
    few = rows._replace(X=rows.X[:, :: rows.X.shape[1] // 4 + 1])
    suspects = at[np.isin(y[:, 0], tied)]
    keys = np.sort(np.concatenate([row_keys(part) for part in _values(few, suspects)]))
    return bool((keys[1:] == keys[:-1]).any())


def _values(rows: Batch, at: Places) -> Iterator[Floats]:
    """Yield these rows a few at a time, with several targets as one number."""
    size = max(HASHED // (rows.X.shape[1] + 1), 256)
    for start in range(0, len(at), size):
        part = at[start : start + size]
        X, y = (_taken(values, part) for values in (rows.X, rows.y))
        yield np.column_stack([X, row_keys(y)])


def _taken(values: Tensor, at: Places) -> Floats:
    """Return the rows at these places, which are in order."""
    if len(at) and at[-1] - at[0] + 1 == len(at):
        return to_floats(values[at[0] : at[-1] + 1])
    return to_floats(rows_at(values, torch.from_numpy(at)))


def _of_labels(labels: Any) -> Folds:
    # NumPy would make floats of a list with some ids beyond int64, and so merge them.
    values = np.asarray(labels, dtype=object if isinstance(labels, list | tuple) else None)
    if values.size != len(values):
        raise bad_option("folds", f"of shape {values.shape}", "Give one label per row")
    values = values.ravel().astype(str) if values.dtype.kind == "O" else values.ravel()
    distinct, at = np.unique(values, return_inverse=True)
    for gap in np.flatnonzero(np.isin(distinct.astype(str), GAPS)):
        raise InputError(f"folds has no label at row {(at == gap).argmax()}. Give every row one.")
    require_few(len(distinct))
    return numbered(distinct)[at]
