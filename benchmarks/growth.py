"""How time and memory grow with ten times the rows of a loop, the length of the tape, or the batch."""

import tracemalloc
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from .breadth import TARGETS
from .contenders import OURS
from .frameworks import FRAMEWORKS
from .programs import PROGRAMS, size_of
from .report import VERDICT, Report, megabytes, milliseconds, ratio, table
from .runner import bursts, in_turns
from .steps import Training
from .trial import Trial
from .worker import CannotRun, first_answer
from .workloads import WORKLOADS

TARGET = 12
ROWS, WIDTH, TAPE = 1000, 256, 2000
# The programs whose work grows in proportion to some sizes, with those
GROWING = {name: ["batch"] for name in PROGRAMS if name in TARGETS and name not in ("gnn", "pinn", "gp", "ragged")}
GROWING |= {"gnn": ["nodes", "edges"], "pinn": ["points"]}

Call = Callable[[], object]
# Takes a factor for the size. It returns once the data is there, with a function that readies the call to be timed.
Problem = Callable[[int], Callable[[], Call]]


def _read_rows(mg: Any, x: Any) -> Any:
    return mg.stack([(row * row).sum() for row in x]).sum()


def _write_rows(mg: Any, x: Any) -> Any:
    y = x.copy()
    for row in range(1, len(y)):
        y[row] = mg.tanh(y[row - 1] * x[row])
    return y.sum()


def _backward_of_loop(loop: Callable[[Any, Any], Any], factor: int) -> Callable[[], Call]:
    import minigrad as mg

    x = mg.ones((factor * ROWS, WIDTH), requires_grad=True)
    return lambda: partial(mg.gradients, loop(mg, x), x, retain_graph=True)


def _long_tape(factor: int) -> Callable[[], Call]:
    import minigrad as mg

    def chain(x: Any) -> Any:
        for _ in range(factor * TAPE):
            x = mg.sin(x)
        return x.sum()

    return lambda: partial(mg.grad(chain), mg.ones(WIDTH))


def _training(name: str, contender: str, factor: int) -> Callable[[], Call]:
    workload = WORKLOADS[name]
    Training(WORKLOADS["mlp-tiny"]).begin(contender)  # so that the imports do not count as memory
    training = Training(replace(workload, batch=factor * workload.batch))

    def ready() -> Call:
        training.begin(contender)
        return training.step

    return ready


def _program(name: str, contender: str, factor: int) -> Callable[[], Call]:
    Training(WORKLOADS["mlp-tiny"]).begin(contender)
    framework, sizes = FRAMEWORKS[contender](), {size: factor * size_of(name, size) for size in GROWING[name]}
    trial = Trial(framework, PROGRAMS[name](framework, **sizes), batches=1)

    def ready() -> Call:
        trial.results(2)
        return trial.step

    return ready


def _measure(problem: Problem, rounds: int, burst: float) -> Iterator[list[list[float]]]:
    """The seconds of a call at both sizes, and the most bytes that are held during it."""
    calls, peaks = {}, []
    for factor in 1, 10:
        ready = problem(factor)
        tracemalloc.start()
        call = ready()
        tracemalloc.reset_peak()
        call()
        peaks.append(float(tracemalloc.get_traced_memory()[1]))
        tracemalloc.stop()
        calls[f"{factor}x"] = bursts(call, burst)
    yield [list(in_turns(calls, rounds, lambda size: next(calls[size])).values()), peaks]


def section(report: Report, options: Namespace) -> Iterator[str]:
    problems: dict[tuple[str, str], Problem] = {
        (f"backward of reading {ROWS} rows", "mg.eager"): partial(_backward_of_loop, _read_rows),
        (f"backward of writing {ROWS} rows", "mg.eager"): partial(_backward_of_loop, _write_rows),
        (f"a tape of {TAPE} ops", "mg.eager"): _long_tape,
    }
    for name in [name for name in options.workloads if name in ("mlp", "cnn", "gpt", "lstm")]:
        problems |= {(f"the batch of `{name}`", each): partial(_training, name, each) for each in OURS}

    for name in [name for name in options.programs if name in GROWING]:
        label = f"the {' and '.join(GROWING[name])} of `{name}`"
        problems |= {(label, each): partial(_program, name, each) for each in OURS}

    times, peaks = ([[title, "Mode", "1x", "10x", "Growth", *VERDICT]] for title in ("Time (ms)", "Memory (MB)"))
    for (work, contender), problem in problems.items():
        if contender in options.contenders:
            answer = first_answer(partial(_measure, problem, max(1, options.rounds // 2), options.burst))
            if isinstance(answer, CannotRun):
                report.note_failures(work, {contender: answer})
                answer = [[answer, answer]] * 2
            for rows, unit, (small, large) in zip((times, peaks), (milliseconds, megabytes), answer):
                verdict = report.judge(ratio(large, small), TARGET, at_most=True)
                rows.append([work, contender, unit(small), unit(large), *verdict])
    yield table(times)
    yield table(peaks)
