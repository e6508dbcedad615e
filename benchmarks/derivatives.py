"""The Jacobian and the Hessian of two dense layers, against `torch.autograd.functional`; and the cost of `jvp`."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from .report import VERDICT, Report, milliseconds, ratio, table
from .runner import bursts, race
from .workloads import WORKLOADS

VARIABLES = 100
MOST_EVALUATIONS = 4
CONTENDERS = "mg.eager", "torch"


def _network(lib: Any, w: Any, x: Any) -> Any:
    return lib.tanh(w @ lib.sin(w @ x)) * x


def _energy(lib: Any, w: Any, x: Any) -> Any:
    return (_network(lib, w, x) ** 2).sum()


FUNCTIONS = {"jacobian": _network, "hessian": _energy}


def _derivatives(name: str, contender: str, burst: float) -> Iterator[Any]:
    rng = np.random.default_rng(0)
    w, x = (rng.normal(0, 0.1, shape).astype(np.float32) for shape in ((VARIABLES, VARIABLES), VARIABLES))
    if contender == "torch":
        import torch

        function = partial(FUNCTIONS[name], torch, torch.tensor(w))
        call = partial(getattr(torch.autograd.functional, name), function, torch.tensor(x))
    else:
        import minigrad as mg

        call = partial(getattr(mg, name)(partial(FUNCTIONS[name], mg, mg.tensor(w))), mg.tensor(x))
    yield call().numpy()
    yield from bursts(call, burst)


def _jvp(name: str, is_plain: bool, burst: float) -> Iterator[Any]:
    """A model's forward pass, alone or with tangents for all its parameters."""
    import minigrad as mg

    mg.random.seed(0)
    workload = WORKLOADS[name]
    model, x = workload.module(mg), mg.tensor(workload.data(np.random.default_rng(0))[0][0])
    params = {key: value.detach() for key, value in model.named_parameters()}

    def f(params: Any) -> Any:
        return mg.functional_call(model, params, (x,))

    call = partial(f, params) if is_plain else lambda: mg.jvp(f, (params,), (params,))[0]
    yield call().numpy()
    yield from bursts(call, burst)


def section(report: Report, options: Namespace) -> Iterator[str]:
    rows = [[f"{VARIABLES} variables (ms)", *CONTENDERS, "Speed-up"]]
    for name in FUNCTIONS:
        chosen = [each for each in CONTENDERS if each in options.contenders]
        times = race(name, {each: partial(_derivatives, name, each, options.burst) for each in chosen}, options.rounds)
        ours, theirs = map(report.note_failures(name, times).get, CONTENDERS)
        speed_up = ratio(theirs, ours)
        rows.append([f"`{name}`", milliseconds(ours), milliseconds(theirs), f"{speed_up:.2f}x" if speed_up else "-"])
    yield table(rows)

    rows = [["Forward pass (ms)", "Alone", "With `jvp`", "Evaluations", *VERDICT]]
    for name in [name for name in options.workloads if not name.endswith("-odd")]:
        ways = {way: partial(_jvp, name, way == "alone", options.burst) for way in ("alone", "jvp")}
        alone, both = map(report.note_failures(name, race(name, ways, options.rounds)).get, ways)
        verdict = report.judge(ratio(both, alone), MOST_EVALUATIONS, at_most=True)
        rows.append([f"`{name}`", milliseconds(alone), milliseconds(both), *verdict])
    yield table(rows)
