"""One sample of each of torch's operators. scripts/score_operators.py runs more."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

# In a process of its own, because importing torch's test tools changes torch's settings.
PROGRAM = """
import torch
from operator_cases import MISTAKES, planted, samples
from score_operators import gradcheck, ours

torch.set_num_threads(1)
right = [*samples(torch.float64, 1), *samples(torch.complex128, 1)]
verdicts = [(sample, *ours(sample)) for sample in right]
others = [(s.name, found, cause) for s, found, cause in verdicts if found != "ok" and gradcheck(s)]
assert len(right) > 700 and len(others) < 0.01 * len(right), others
assert all(status == "inconclusive" and cause for _, status, cause in others), others

passed = [sample for sample, status, _ in verdicts if status == "ok"][:500:5]
mistakes = list(MISTAKES.values())
wrong = [planted(sample, mistakes[k % len(mistakes)]) for k, sample in enumerate(passed)]
missed = [sample.name for sample in wrong if sample and ours(sample)[0] != "wrong"]
assert sum(map(bool, wrong)) > 70 and not missed, missed
"""


def test_no_false_alarm_or_refusal_where_gradcheck_passes_and_no_planted_mistake_missed():
    scripts = Path(__file__).parents[2] / "scripts"
    done = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", PROGRAM], cwd=scripts, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
