"""Many kinds of work: compiled, over the fastest peer, and eager, over eager PyTorch."""

from argparse import Namespace
from collections.abc import Iterator

from . import loops
from .contenders import CONTENDERS, PEERS
from .report import VERDICT, Report, fastest, mean, milliseconds, ratio, table
from .runner import Figures
from .trial import PASSES, first_calls, warm_steps

TARGETS = {
    **dict.fromkeys(["resnet", "mobilenet", "unet", "llama", "attention-long", "gnn", "recommender", "moe"], 1.2),
    **dict.fromkeys(["pinn", "per-example", "ranking"], 1.2),
    "mlp-wide": 1.0,
    "custom-op": 2.5,
    "gp": 1.2,
    "small-linalg": 3,
    "ragged": 1.2,
}
FURTHER_TARGETS = {"fft": 1.0}  # which are no part of the means
MEAN_TARGET, RAGGED_FIRST_TARGET = 2.3, 0.4
EAGER = [name for name in (*TARGETS, *loops.TARGETS) if name != "ragged"]
EAGER_TARGET, EAGER_MEAN_TARGET = 0.35, 0.75


def section(report: Report, options: Namespace) -> Iterator[str]:
    times, notes = {}, {}
    for name in options.programs:
        if name in TARGETS | FURTHER_TARGETS or name in EAGER:  # compiled loops have a section of their own
            contenders = CONTENDERS if name in TARGETS | FURTHER_TARGETS else ["mg.eager", "torch"]
            times[name], notes[name] = warm_steps(report, options, name, contenders)
        if name == "ragged":
            cold = first_calls(report, options, name, CONTENDERS, PASSES[name])
            times["ragged-first"] = {each: ratio(time, float(PASSES[name])) or time for each, time in cold.items()}
    if times:
        yield from comparisons(report, times, notes)


def comparisons(report: Report, times: dict[str, Figures], notes: dict[str, str]) -> Iterator[str]:
    rows = [[f"`{name}`", *[milliseconds(own.get(each)) for each in CONTENDERS]] for name, own in times.items()]
    yield table([["Step (ms)", *CONTENDERS], *rows])

    rows, speed_ups = [["Workload", "Fastest peer", "mg.jit over it", *VERDICT, "Note"]], {}
    for name, target in (TARGETS | {"ragged-first": RAGGED_FIRST_TARGET} | FURTHER_TARGETS).items():
        if name in times:
            own, best = times[name], fastest(times[name], PEERS)
            absent = [peer for peer in PEERS if not isinstance(own.get(peer), float)]
            speed_ups[name] = ratio(own.get(best), own.get("mg.jit"))
            verdict = report.judge(speed_ups[name], target, absent=absent)
            rows.append([f"`{name}`", best or "-", *verdict, notes.get(name, "")])
            report.plot("Many kinds of work: mg.jit over the fastest peer", name, speed_ups[name], target)
    verdict = report.judge(mean(map(speed_ups.get, TARGETS)), MEAN_TARGET)
    yield table([*rows, ["Geometric mean, without `ragged-first` and `fft`", "", *verdict, ""]])

    speed_ups = {name: ratio(own.get("torch"), own.get("mg.eager")) for name, own in times.items() if name in EAGER}
    rows = [[f"`{name}`", *report.judge(speed_up, EAGER_TARGET)] for name, speed_up in speed_ups.items()]
    verdict = report.judge(mean(map(speed_ups.get, EAGER)), EAGER_MEAN_TARGET)
    yield table([["Workload", "Eager over torch", *VERDICT], *rows, ["Geometric mean", *verdict]])
