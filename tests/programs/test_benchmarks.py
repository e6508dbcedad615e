"""The benchmark runs and judges rightly. No time that it measures is looked at."""

import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from numpy.testing import assert_allclose
from peers import torch

import minigrad as mg
from benchmarks import breadth, loops, operators, plain_c, steps
from benchmarks.chart import MET, MISSED, chart
from benchmarks.frameworks import FRAMEWORKS
from benchmarks.programs import PROGRAMS
from benchmarks.report import Report
from benchmarks.runner import ResultsDiffer, check_agreement, in_turns
from benchmarks.trial import Trial, unusual
from benchmarks.worker import CannotRun
from benchmarks.workloads import WORKLOADS

ODD = ["mlp-tiny-odd", "cnn-odd", "gpt-odd", "lstm-odd"]
TINY = {
    "resnet": {"batch": 2, "side": 8, "widths": (16, 16, 16)},
    "llama": {"batch": 2, "context": 5, "vocabulary": 11, "width": 16, "hidden": 7},
    "custom-op": {"batch": 3, "widths": (4, 5, 3)},
    "gp": {"points": 7},
    "fft": {"batch": 2, "side": 5},
    "hmm": {"batch": 2, "states": 3, "symbols": 5, "steps": 6},
    "kalman": {"size": 5, "observed": 3, "steps": 4},
    "decode": {"count": 3, "vocabulary": 11, "width": 8},
    "springs": {"masses": 3, "steps": 5},
    "garch": {"steps": 5},
}


def run(options):
    command = [sys.executable, "-m", "benchmarks", "--rounds", "1", "--burst", "0", *options.split()]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return " ".join(result.stdout.split())


def test_a_short_run_times_what_was_chosen():
    text = run("--sections steps --workloads mlp-tiny-odd --contenders mg.jit")
    assert re.search(r"\| `mlp-tiny-odd` \| - \| [\d.]+ \| - \|", text) and "GFLOP/s" in text
    assert text.endswith("Targets met: 0 of the 0 measured.")


@pytest.mark.large
def test_a_run_of_every_section_measures_every_target(tmp_path):
    pytest.importorskip("optax")
    text = run(f"--workloads mlp --contenders mg.eager mg.jit torch jax.jit --chart {tmp_path / 'chart.svg'}")
    assert "not measured" not in text and "could not run" not in text
    assert "cumsum" in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize("peer", ["torch", pytest.param("jax.jit", marks=pytest.mark.large)])
@pytest.mark.parametrize("name", ODD)
def test_each_framework_trains_the_same_model(name, peer):
    pytest.importorskip("optax" if peer == "jax.jit" else peer)

    def losses(contender):
        training = steps.Training(replace(WORKLOADS[name], batch=2))
        return training.begin(contender) + training.losses(1)

    assert_allclose(losses("mg.eager"), losses(peer), rtol=1e-4)


@pytest.mark.parametrize("name", ODD)
def test_the_count_of_operations_is_pytorchs(name, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # the counter cannot see into fused kernels
    workload = replace(WORKLOADS[name], batch=2)
    model, x = workload.module(torch), torch.tensor(workload.data(np.random.default_rng(0))[0][0])
    counter = torch.utils.flop_counter.FlopCounterMode(display=False)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), counter:
        model(x).sum().backward()
    assert workload.flops() == pytest.approx(counter.get_total_flops(), rel=0.01)


@pytest.mark.parametrize("operator", operators.GROUPS["odd sizes"], ids=str)
def test_each_framework_computes_the_same_operator(operator):
    x = np.random.default_rng(0).normal(size=(5, 9))
    assert operator.loss(mg, mg.tensor(x)).item() == pytest.approx(operator.loss(torch, torch.tensor(x)).item())


@pytest.mark.parametrize("losses", [[1.0, 1.01], [1.0, float("nan")], [1.0]])
def test_results_that_differ_stop_the_run(losses):
    with pytest.raises(ResultsDiffer, match="mlp"):
        check_agreement("mlp", {"mg.jit": losses, "torch": [1.0, 1.0]})


def test_contenders_take_turns_until_they_fail():
    asked, failure = [], CannotRun()

    def sample(name):
        asked.append(name)
        return failure if name == "b" else [len(asked) ** 2]

    assert in_turns("abc", 3, sample) == {"a": 25, "b": failure, "c": 16}
    assert "".join(asked) == "abccaac"


def test_verdicts_are_against_the_fastest_peer_and_name_those_that_did_not_run():
    times = {"mg.eager": 0.008, "mg.jit": 0.001, "torch": 0.004, "torch.compile": CannotRun("no C++"), "jax.jit": 0.002}
    report = Report()
    text = " ".join("".join(steps.comparisons(report, {"mlp": report.note_failures("mlp", times)})).split())
    assert "| jax.jit | 2.00x | ≥ 1.7x | met, without torch.compile | 0.50x | ≥ 0.8x | **missed** |" in text
    assert [report.judge(ratio, 12, at_most=True)[-1] for ratio in (11, 13, None)] == [
        "met",
        "**missed**",
        "not measured",
    ]
    assert report.summary() == "torch.compile could not run mlp: no C++\n\nTargets met: 2 of the 4 measured."


def test_the_chart_has_a_bar_to_scale_for_each_speed_up():
    _, fast, slow = ElementTree.fromstring(chart({"a & b": {"fast": (3, 2), "slow": (1.5, 2)}})).findall("{*}rect")
    assert float(fast.get("width")) == pytest.approx(2 * float(slow.get("width")))
    assert (fast.get("fill"), slow.get("fill")) == (MET, MISSED)


def results(contender, name, sizes):
    framework = FRAMEWORKS[contender]()
    return Trial(framework, PROGRAMS[name](framework, **sizes), batches=2).results(3)


@pytest.mark.parametrize("name", TINY)
def test_a_tiny_program_gives_pytorchs_results(name):
    assert_allclose(*[results(each, name, TINY[name]) for each in ("mg.eager", "torch")], rtol=1e-4, atol=1e-5)


@pytest.mark.large
@pytest.mark.parametrize("name", PROGRAMS)
def test_all_frameworks_agree_on_a_program(name):
    pytest.importorskip("optax")
    text = run(f"--sections breadth loops --workloads {name} --contenders mg.eager mg.jit torch jax.jit")
    assert f"`{name}`" in text and "could not run" not in text


def test_every_program_has_a_target():
    assert list(PROGRAMS) == [*breadth.TARGETS, *breadth.FURTHER_TARGETS, *loops.TARGETS, *loops.FURTHER_TARGETS]


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("name", plain_c.LOOPS)
def test_a_loop_in_c_gives_the_same_losses(name):
    assert_allclose(*[trial(name, **TINY[name]).results(3) for trial in plain_c.FORWARD.values()], rtol=1e-5)


def test_a_mean_is_judged_only_over_all_of_its_workloads():
    def text(names):
        times = {name: {"mg.eager": 8.0, "mg.jit": 1.0, "torch": 4.0, "jax.jit": 2.5} for name in names}
        return " ".join("".join(breadth.comparisons(Report(), times, {"gp": "solve in NumPy"})).split())

    assert "| `gp` | jax.jit | 2.50x | ≥ 1.2x | met, without torch.compile | solve in NumPy |" in text(["gp"])
    assert text(["gp"]).count("not measured") == 2
    assert "| 2.50x | ≥ 2.3x | met |" in text(PROGRAMS) and "| 0.50x | ≥ 0.75x | **missed** |" in text(PROGRAMS)


@pytest.mark.native
@pytest.mark.parametrize(
    ("function", "note"),
    [
        (lambda x: x + 1, "^$"),
        (lambda x: mg.linalg.expm(x) + 1, "(?i)^expm.* in NumPy$"),
        (lambda x: x + np.random.rand(), "^runs (as a deferred call|eagerly)"),
    ],
)
def test_a_note_tells_what_is_not_a_whole_native_call(function, note):
    jitted = mg.jit(function)
    for _ in range(3):
        jitted(mg.eye(3))
    assert re.search(note, unusual(jitted.explain()))
