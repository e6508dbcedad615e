"""The benchmark runs and judges rightly. No time that it measures is looked at."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.report import report
from benchmarks.runner import LossesDiffer, check_agreement
from benchmarks.worker import CannotRun


def test_a_short_run_compares_both_modes_with_pytorch():
    options = "--workloads mlp-tiny-odd --contenders mg.eager mg.jit torch --rounds 1 --burst 0 --steps-only"
    command = [sys.executable, "-m", "benchmarks", *options.split()]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "mg.jit step" in result.stdout
    assert "mg.eager step" in result.stdout


@pytest.mark.parametrize("loss", [1.01, float("nan")])
def test_losses_that_differ_stop_the_run(loss):
    with pytest.raises(LossesDiffer, match="mlp"):
        check_agreement("mlp", {"mg.jit": [2.0, loss], "torch": [2.0, 1.0]})


def test_verdicts_are_against_the_fastest_peer_and_name_those_that_did_not_run():
    times = {"mg.eager": 0.008, "mg.jit": 0.001, "torch": 0.004, "torch.compile": CannotRun("no C++"), "jax.jit": 0.002}
    text = " ".join(report({"mlp": times}, {}, {"minigrad": 0.16, "numpy": 0.1}).split())
    assert "| jax.jit | 2.000 | 2.00x | 1.15x | met, without torch.compile |" in text
    assert "| torch | 4.000 | 0.50x | 0.80x | MISSED |" in text
    assert "| numpy | 100.0 | 0.62x | 0.67x | MISSED |" in text
    assert "torch.compile could not run mlp: no C++" in text
