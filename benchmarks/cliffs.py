"""What `jit` costs on programs not written for it: with Python in the step, ever new shapes, or large state."""

import io
import logging
import tracemalloc
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, cycle
from typing import Any

import numpy as np

from .contenders import module_parts, module_step
from .report import VERDICT, Report, megabytes, milliseconds, ratio, table
from .runner import bursts, race
from .workloads import WORKLOADS

SHARE, TINY_SHARE, MOST_OVER_EAGER, MOST_GROWTH = 0.65, 0.15, 1.5, 2.0
ROWS = 1000  # and a thousand times as many


def _busy(mg: Any, optimizer: Any, loss_of: Callable[..., Any]) -> Callable[..., Any]:
    """A step that also logs, counts, calls `.item()`, draws from `np.random` and steps its scheduler."""
    scheduler, log, steps = (
        mg.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10**9),
        logging.getLogger("step"),
        count(),
    )
    log.setLevel(logging.INFO)
    log.addHandler(logging.StreamHandler(io.StringIO()))

    def step(x: Any, y: Any) -> Any:
        optimizer.zero_grad()
        loss = loss_of(x, y) * (1 + 1e-7 * np.random.rand())
        loss.backward()
        optimizer.step()
        scheduler.step()
        value = loss.item()
        if (number := next(steps)) % 10 == 0:
            log.info("step %d: loss %.3f", number, value)
        return loss

    return step


def _steps(name: str, form: str, burst: float) -> Iterator[Any]:
    import minigrad as mg

    workload, rng = WORKLOADS[name], np.random.default_rng(0)
    optimizer, loss_of = module_parts(mg, workload, workload.weights(rng), wrap=mg.jit if form == "model" else None)
    step = _busy(mg, optimizer, loss_of) if form == "busy" else module_step(optimizer, loss_of)
    step = mg.jit(step) if form in ("busy", "plain") else step
    batches = zip(*[cycle(list(map(mg.tensor, part))) for part in workload.data(rng)])
    yield [step(*next(batches)).item() for _ in range(10)]
    yield from bursts(lambda: step(*next(batches)), burst)


# Programs that compiling cannot help. Each gives a step, and its arguments for call number `n`.


def _classifier(mg: Any, chosen: Callable[..., Any]) -> Callable[..., Any]:
    model = mg.nn.Sequential(mg.nn.Linear(32, 64), mg.nn.ReLU(), mg.nn.Linear(64, 4))
    optimizer = mg.optim.Adam(model.parameters())
    return module_step(optimizer, lambda x, y: mg.nn.functional.cross_entropy(*chosen(model(x), y)))


def _batch(mg: Any, n: int, size: int) -> tuple[Any, Any]:
    rng = np.random.default_rng(n)
    return mg.tensor(rng.normal(size=(size, 32)), "float32"), mg.tensor(rng.integers(4, size=size))


def _new_shapes(mg: Any) -> Any:
    return _classifier(mg, lambda *both: both), lambda n: _batch(mg, n, 20 + n)


def _masks(mg: Any) -> Any:
    return _classifier(mg, lambda logits, y: (logits[y > 0], y[y > 0])), lambda n: _batch(mg, n, 512)


def _growing_cache(mg: Any) -> Any:
    cache, mix = mg.zeros((400, 32)), mg.nn.Linear(32, 32).requires_grad_(False)

    def step(x: Any, t: int) -> Any:
        cache[t] = mix(x)
        return mg.nn.functional.softmax(cache[: t + 1] @ x, 0) @ cache[: t + 1] @ x

    return step, lambda n: (_batch(mg, n, 1)[0][0], n)


def _many_reads(mg: Any) -> Any:
    def step(x: Any) -> Any:
        for _ in range(20):
            x = x / 2 if x.sum().item() > 0 else x + 1
        return x.sum()

    return step, lambda n: _batch(mg, n, 1)[:1]


UNHELPED = {
    "400 batch sizes in turn": _new_shapes,
    "a mask of changing size": _masks,
    "a KV cache that grows": _growing_cache,
    "`.item()` after every other op": _many_reads,
}


def _unhelped(name: str, is_jitted: bool) -> Iterator[Any]:
    import minigrad as mg

    mg.random.seed(0)
    step, arguments = UNHELPED[name](mg)
    step, calls = mg.jit(step) if is_jitted else step, [arguments(n) for n in range(400)]
    yield [step(*each).item() for each in calls[:5]]  # the first three compilations
    turns = cycle(calls[5:] + calls[:5])
    # Not the median of short bursts, which would hide a compilation.
    yield from bursts(lambda: [step(*next(turns)) for _ in calls], 0)


# Steps that touch a few rows of a table. Each gives the step for a number of rows.


def _write_row(mg: Any, rows: int) -> Callable[[Any], Any]:
    buffer = mg.zeros((rows, 32))

    def step(ids: Any) -> Any:
        buffer[ids[0]] = ids[1]
        return buffer[ids].sum()

    return step


def _read_rows(mg: Any, rows: int) -> Callable[[Any], Any]:
    features = mg.ones((rows, 33))[:, :-1]
    return lambda ids: features[ids].sum()


def _embedding(mg: Any, rows: int) -> Callable[[Any], Any]:
    embedding = mg.nn.Embedding.from_pretrained(mg.ones((rows, 32)), freeze=False)
    step = module_step(mg.optim.SGD(embedding.parameters(), 0.1), lambda ids, _: (embedding(ids) ** 2).mean())
    return lambda ids: step(ids, None)


def _dataset(mg: Any, rows: int) -> Callable[[Any], Any]:
    dataset = np.ones((rows, 32), np.float32)
    return lambda ids: mg.tensor(dataset[ids.numpy()]).sum() * (len(dataset) / rows)


TOUCHING = {
    "write a row of a buffer": _write_row,
    "read rows of a slice": _read_rows,
    "SGD on an embedding": _embedding,
    "read rows of a NumPy dataset": _dataset,
}


def _touching(name: str, rows: int, burst: float) -> Iterator[Any]:
    import minigrad as mg

    step, ids = mg.jit(TOUCHING[name](mg, rows)), mg.arange(0, 640, 10)
    yield [step(ids).item() for _ in range(5)]
    yield from bursts(lambda: step(ids), burst)


def _peak(name: str, rows: int) -> float:
    import minigrad as mg

    step, ids = mg.jit(TOUCHING[name](mg, rows)), mg.arange(0, 640, 10)
    for _ in range(5):
        step(ids)
    tracemalloc.start()
    step(ids)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return float(peak)


def section(report: Report, options: Namespace) -> Iterator[str]:
    def timed(work: str, contenders: dict[str, Any]) -> list[Any]:
        times = report.note_failures(work, race(work, contenders, options.rounds))
        return [times[name] for name in contenders]

    rows = [["Step (ms)", "Eager", "Only the model jitted", "Plain", "With Python", "Its share of the speed", *VERDICT]]
    for name in options.workloads:
        times = timed(
            name, {form: partial(_steps, name, form, options.burst) for form in ("eager", "model", "plain", "busy")}
        )
        verdict = report.judge(ratio(*times[2:]), TINY_SHARE if "tiny" in name else SHARE)
        rows.append([f"`{name}`", *map(milliseconds, times), *verdict])
    yield table(rows)

    rows = [["400 calls (ms)", "Eager", "mg.jit", "Over eager mode's time", *VERDICT]]
    for name in UNHELPED:
        eager, jitted = timed(
            name, {form: partial(_unhelped, name, form == "mg.jit") for form in ("mg.eager", "mg.jit")}
        )
        verdict = report.judge(ratio(jitted, eager), MOST_OVER_EAGER, at_most=True)
        rows.append([name, milliseconds(eager), milliseconds(jitted), *verdict])
    yield table(rows)

    sizes = ROWS, 1000 * ROWS
    rows = [["A call", *[f"{unit}, {size:,} rows" for unit in ("MB", "ms") for size in sizes], "Growth", *VERDICT]]
    for name in TOUCHING:
        small, large = timed(name, {str(size): partial(_touching, name, size, options.burst) for size in sizes})
        figures = *[megabytes(_peak(name, size)) for size in sizes], milliseconds(small), milliseconds(large)
        rows.append([name, *figures, *report.judge(ratio(large, small), MOST_GROWTH, at_most=True)])
    yield table(rows)
