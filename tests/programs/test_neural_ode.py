"""The example that fits a neural ODE through an adaptive solver."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

import minigrad as mg

EXAMPLE = Path(__file__).parents[2] / "examples" / "neural_ode.py"


def test_the_solver_and_its_gradient_match_an_exponential():
    solve, times = runpy.run_path(str(EXAMPLE))["solve"], mg.tensor([0.0, 0.5, 2.0])
    last = mg.value_and_grad(lambda rate: solve(lambda y: -rate * y, mg.ones(1), times, 1e-4)[-1, 0])
    np.testing.assert_allclose(mg.stack(last(1.5)), [np.exp(-3), -2 * np.exp(-3)], 0.01)


@pytest.mark.large
def test_a_short_run_nears_the_true_path_and_draws_it(tmp_path):
    result = subprocess.run([sys.executable, EXAMPLE, "--steps", "1000"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"true path: (\S+)", result.stdout)[1]) < 0.2
    assert imread(tmp_path / "neural_ode.png").std() > 0
