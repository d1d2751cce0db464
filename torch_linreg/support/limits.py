"""The sizes at which the package changes its method, in one object.

Tests lower them, to take the paths of large data with small data.
"""

from dataclasses import dataclass


@dataclass(slots=True)
class Limits:
    """Each limit is read when it is needed, so a change takes effect at once."""

    # Tables
    text_block: int = 6 * 2**20  # bytes parsed at a time, and so the longest row of a narrow table
    batch_cells: int = 2**21  # cells that are read at a time from a typed table
    batch_rows: int = 4096  # rows that are read at a time from a typed table, at least
    stored_cells: int = 384 * 2**20  # bytes of cells that are kept in memory
    dense_design: int = 384 * 2**20  # bytes of X that are kept in memory; more is streamed
    encoded_batch: int = 2**22  # numbers encoded at a time
    counted_groups: int = 2**17  # groups of each class that are counted
    counted_spellings: int = 100_000  # spellings of a column that are counted
    ordered_sums: int = 2**24  # numbers that are held at once, to put them in order of time
    checked_numbers: int = 2**20  # numbers checked, where checking all would outlast the fit
    level_gain: int = 5  # terms for each numeric column, above which sums are taken by level

    # Training
    gpu_numbers: int = 2**24  # numbers in X, above which `train` uploads it
    checkpoint_interval: float = 1.0  # seconds between saves, at least
    history_numbers: int = 10_000_000  # numbers in the path of parameters that a history keeps

    # Fitting
    small_problem: int = 2**21  # numbers, up to which the last digits cost milliseconds
    narrow_block: int = 128  # columns and targets of a small problem that is taken as one block
    copied_numbers: int = 2**21  # numbers in X, up to which a result keeps a copy
    compiled_numbers: int = 2**23  # numbers in X, from which loading the compiler pays
    gpu_work: float = 1e11  # rows × columns², where a CPU needs as long as CUDA does to start
    gpu_batch: int = 2**24  # numbers at a time, which hide the cost of launching a kernel
    array_rows: int = 2**62  # the most rows in a batch of arrays
    gathered_rows: int = 2**62  # the most rows that a source's small batches are gathered into
    remembered_rows: int = 2**18  # rows of a source whose copies, coming later, join their fold
    condensing_passes: float = 0  # the fewest passes that condensing is taken to cost
    sorted_values: int = 2**20  # values that are held at once, to find their quantiles
    few_coefficients: int = 200  # of one target, up to which every step has a Hessian
    hessian_size: int = 10_001  # the most coefficients, or terms, in a matrix of their products
    principal_axes: int = 4096  # the most rows or columns whose principal axes are found
    kept_bytes: int = 2**30  # of a source's rows that are kept on the host; more are spilled
    quick_robust: float = 1e10  # rows × columns² × targets for which robust errors take a second
    solved_at_once: int = 2**21  # numbers in the problems that `solve` takes at a time on a CPU


LIMITS = Limits()
