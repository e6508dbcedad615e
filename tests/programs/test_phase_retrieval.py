"""The example that recovers a phase through an FFT."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib.image import imread

EXAMPLE = Path(__file__).parents[2] / "examples" / "phase_retrieval.py"


@pytest.mark.large
def test_the_image_is_recovered_to_about_the_noise_and_drawn(tmp_path):
    result = subprocess.run([sys.executable, EXAMPLE, "--steps", "300"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"Relative error: (\S+)", result.stdout)[1]) < 0.03
    assert imread(tmp_path / "phase_retrieval.png").std() > 0
