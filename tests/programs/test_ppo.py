"""The example that learns to balance CartPole."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from matplotlib.image import imread

EXAMPLE = Path(__file__).parents[2] / "examples" / "ppo.py"


@pytest.mark.parametrize(("rollouts", "least"), [(8, 100), pytest.param(100, 475, marks=pytest.mark.large)])
def test_it_learns_and_draws_its_returns(rollouts, least, tmp_path, monkeypatch, capsys):
    """Random actions have a mean return of 22."""
    monkeypatch.setattr(sys, "argv", ["ppo.py", "--rollouts", str(rollouts), "--plot", str(tmp_path / "ppo.png")])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert float(re.search(r"episodes: (\S+)", capsys.readouterr().out)[1]) >= least
    assert imread(tmp_path / "ppo.png").std() > 0
