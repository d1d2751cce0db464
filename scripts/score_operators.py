"""Score check_gradients beside torch.autograd.gradcheck on torch's own operator samples.

python scripts/score_operators.py [SAMPLES OF EACH OPERATOR]
"""

import sys
import time
import warnings
from collections import Counter

import torch
from operator_cases import MISTAKES, Sample, planted, samples

import torch_linreg as tl

EVERY_FOURTH = slice(None, None, 4)


def ours(sample: Sample) -> tuple[str, str]:
    """The status and its cause."""
    try:
        report = tl.check_gradients(sample.fn, sample.inputs)
    except Exception as error:
        return "refused", repr(error)
    return report.status, " ".join([*map(str, report.findings), *report.inconclusive])


def gradcheck(sample: Sample, fast: bool = False) -> bool:
    try:
        return torch.autograd.gradcheck(sample.fn, sample.inputs, fast_mode=fast)
    except Exception:
        return False


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|")


def header(*cells: str) -> None:
    row(*cells)
    row(*["---"] * len(cells))


def as_they_are(each: int) -> None:
    header("Type", "Operators", "Samples", "ok", "Inconclusive", "False alarms", "Refused", "Time")
    others = Counter()
    for dtype in torch.float64, torch.complex128:
        statuses, names, seconds = Counter(), set(), Counter()
        for sample in samples(dtype, each):
            start = time.perf_counter()
            if not gradcheck(sample):
                continue
            middle, (status, cause) = time.perf_counter(), ours(sample)
            seconds.update(gradcheck=middle - start, ours=time.perf_counter() - middle)
            statuses[status] += 1
            names.add(sample.name)
            others[f"{sample.name}, {status}: {cause}"] += status != "ok"
        counts = (statuses[status] for status in ("ok", "inconclusive", "wrong", "refused"))
        ratio = f"{seconds['ours'] / seconds['gradcheck']:.2f} of gradcheck's"
        row(str(dtype).removeprefix("torch."), len(names), statuses.total(), *counts, ratio)
    print("", *(f"{count} × {line}" for line, count in (+others).items()), "", sep="\n")


def with_mistakes() -> None:
    right = [sample for sample in samples(torch.float64, 1, EVERY_FOURTH) if gradcheck(sample)]
    header(
        "Planted in the gradient", "Cases", "`check_gradients` misses", "`gradcheck`", "Fast mode"
    )
    for name, mistake in MISTAKES.items():
        cases = [case for sample in right if (case := planted(sample, mistake))]
        missed = [case.name for case in cases if ours(case)[0] != "wrong"]
        theirs = (sum(gradcheck(case, fast) for case in cases) for fast in (False, True))
        row(name.capitalize(), len(cases), " ".join([str(len(missed)), *missed]), *theirs)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    as_they_are(int(sys.argv[1]) if sys.argv[1:] else 3)
    with_mistakes()
