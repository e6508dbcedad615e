"""The example that writes soft dynamic time warping as a custom op."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread
from scipy.special import logsumexp

EXAMPLE = Path(__file__).parents[2] / "examples" / "soft_dtw.py"


def test_the_op_is_a_soft_minimum_over_all_alignments():
    a, b = np.random.default_rng(0).normal(size=(2, 4)) / 4

    def totals(i, j):
        rest = [total for k, m in ((i - 1, j), (i, j - 1), (i - 1, j - 1)) if min(k, m) >= 0 for total in totals(k, m)]
        return (a[i] - b[j]) ** 2 + np.array(rest or [0])

    found = runpy.run_path(str(EXAMPLE))["soft_dtw"](a, b[:3])
    assert float(found) == pytest.approx(-0.1 * logsumexp(-totals(3, 2) / 0.1))


@pytest.mark.large
def test_a_short_run_checks_the_op_keeps_the_peak_and_draws_it(tmp_path):
    result = subprocess.run([sys.executable, EXAMPLE, "--steps", "40"], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert re.search(r"pass: .*passed: .*second derivative", result.stdout, re.DOTALL)
    assert float(re.search(r"(\S+) by soft DTW", result.stdout)[1]) > 0.8
    assert imread(tmp_path / "soft_dtw.png").std() > 0
