"""The example that solves a differential equation."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib.image import imread

EXAMPLE = Path(__file__).parents[2] / "examples" / "pinn.py"


@pytest.mark.large
def test_a_short_run_nears_the_exact_solution_and_draws_it(tmp_path):
    command = [sys.executable, EXAMPLE, "--steps", "600", "--tolerance", "0.1"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "JitWarning" not in result.stderr
    assert float(re.search(r"exact solution: (\S+)", result.stdout)[1]) < 0.1
    assert imread(tmp_path / "pinn.png").std() > 0
