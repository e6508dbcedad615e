"""The results as Markdown tables."""

from collections.abc import Iterable, Iterator, Sequence

from .contenders import CONTENDERS, PEERS
from .runner import Times
from .worker import CannotRun
from .workloads import WORKLOADS

IMPORT_TARGET = 1.5  # at most this many times NumPy's


def report(steps: dict[str, Times], first_steps: dict[str, Times], imports: Times) -> str:
    rows = [[name, *[_milliseconds(times.get(each)) for each in CONTENDERS]] for name, times in steps.items()]
    header = ["Workload", "Measure", "ms", "Against", "ms", "Speed-up", "Target", "Verdict"]
    failures = {
        f"{contender} could not run {name}: {' '.join(str(time).split()):.400}": None
        for name, times in [*steps.items(), *first_steps.items()]
        for contender, time in times.items()
        if isinstance(time, CannotRun)
    }
    tables = [table([["Step (ms)", *CONTENDERS], *rows]), table([header, *_verdicts(steps, first_steps, imports)])]
    return "\n\n".join([*tables, *failures])


def _verdicts(steps: dict[str, Times], first_steps: dict[str, Times], imports: Times) -> Iterator[list[str]]:
    for name, times in steps.items():
        yield from _compare(name, "step", times, "mg.jit", PEERS, WORKLOADS[name].jit_target)
        yield from _compare(name, "step", times, "mg.eager", ["torch"], WORKLOADS[name].eager_target)
    for name, times in first_steps.items():
        yield from _compare(name, "first step", times, "mg.jit", ["jax.jit"], 1)
    yield from _compare("", "import", imports, "minigrad", ["numpy"], 1 / IMPORT_TARGET)


def _compare(
    workload: str, measure: str, times: Times, ours: str, peers: Iterable[str], target: float
) -> Iterator[list[str]]:
    """A row against the fastest of `peers`, if there is anything to compare."""
    ran = {name: time for name, time in times.items() if isinstance(time, float)}
    if ours in ran and (rivals := [name for name in peers if name in ran]):
        best = min(rivals, key=ran.__getitem__)
        ratio, absent = ran[best] / ran[ours], [name for name in peers if name not in ran]
        verdict = "MISSED" if ratio < target else f"met, without {' and '.join(absent)}" if absent else "met"
        cells = [_milliseconds(ran[ours]), best, _milliseconds(ran[best]), f"{ratio:.2f}x", f"{target:.2f}x", verdict]
        yield [workload, f"{ours} {measure}", *cells]


def _milliseconds(time: float | CannotRun | None) -> str:
    if not isinstance(time, float):
        return "-" if time is None else "cannot run"
    return f"{time * 1e3:.{3 if time < 0.01 else 1}f}"


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
