"""The cost of one eager op on tensors so small that it is all overhead, against PyTorch."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from .report import VERDICT, Report, mean, microseconds, ratio, table
from .runner import bursts, race

LIBRARIES = {"mg.eager": "minigrad", "torch": "torch"}
MOST_OVER_TORCH = 1.5
OPS: dict[str, Callable[[Any, Any], Any]] = {
    "x + y": lambda x, y: x + y,
    "x.sum()": lambda x, y: x.sum(),
    "x[0]": lambda x, y: x[0],
    "x @ y": lambda x, y: x @ y,
    "x.reshape(2, 8)": lambda x, y: x.reshape(2, 8),
    "x.logsumexp(1)": lambda x, y: x.logsumexp(1),
}


def _calls(name: str, contender: str, is_recorded: bool, burst: float) -> Iterator[Any]:
    lib, arrays = import_module(LIBRARIES[contender]), np.random.default_rng(0).standard_normal((2, 4, 4), np.float32)
    call = partial(OPS[name], *[lib.tensor(array, requires_grad=is_recorded) for array in arrays])
    yield call().detach().numpy()
    yield from bursts(call, burst)


def section(report: Report, options: Namespace) -> Iterator[str]:
    chosen = [each for each in LIBRARIES if each in options.contenders]
    for title, is_recorded in ("Without a gradient (µs)", False), ("Recorded for one (µs)", True):
        rows, shares = [[title, *LIBRARIES, "Over PyTorch's time", *VERDICT]], []
        for name in OPS:
            contenders = {each: partial(_calls, name, each, is_recorded, options.burst) for each in chosen}
            times = report.note_failures(name, race(name, contenders, options.rounds))
            shares.append(share := ratio(times.get("mg.eager"), times.get("torch")))
            cells = [microseconds(times.get(each)) for each in LIBRARIES]
            rows.append([f"`{name}`", *cells, f"{share:.2f}x" if share else "-", "", ""])
        yield table([*rows, ["Geometric mean", "", "", *report.judge(mean(shares), MOST_OVER_TORCH, at_most=True)]])
