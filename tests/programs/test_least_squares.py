"""The example in which SciPy fits a curve with our Jacobian."""

import re
import subprocess
import sys
from pathlib import Path

from matplotlib.image import imread

EXAMPLE = Path(__file__).parents[2] / "examples" / "least_squares.py"


def test_each_parameter_is_found_within_its_error_and_drawn(tmp_path):
    result = subprocess.run([sys.executable, EXAMPLE], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    rows = [list(map(float, row)) for row in re.findall(r"(\S+) \+- (\S+) +\(true: (\S+)\)", result.stdout)]
    assert len(rows) == 8 and all(abs(found - true) < 4 * error < 0.2 for found, error, true in rows)
    assert imread(tmp_path / "least_squares.png").std() > 0
