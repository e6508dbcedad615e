"""Comparing a program under `jit` with the same program run eagerly."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from minigrad.core import pytree


def strict(function):
    return mg.jit(function, strict=True)


def eager(function):
    return function


def assert_same(actual, expected, rtol=1e-4, atol=1e-5):
    (actual, structure), (expected, wanted) = pytree.flatten(actual), pytree.flatten(expected)
    assert structure == wanted
    for position, (a, b) in enumerate(zip(actual, expected)):
        assert isinstance(a, mg.Tensor) == isinstance(b, mg.Tensor), position
        if isinstance(b, mg.Tensor):
            assert a.requires_grad == b.requires_grad, position
            a, b = a.numpy(), b.numpy()
        if not isinstance(b, np.ndarray):
            assert type(a) is type(b) and a == b, position
        elif b.dtype.kind in "fc":
            np.testing.assert_allclose(a, b, rtol, atol, err_msg=f"leaf {position}", strict=True)
        else:
            np.testing.assert_array_equal(a, b, err_msg=f"leaf {position}", strict=True)


def assert_identical(actual, expected):
    assert_same(actual, expected, 0, 0)


def run(program, jit):
    """What `program(jit)` yields. It is looked at only afterwards, so whatever was overwritten shows."""
    mg.random.seed(0)
    results = list(program(jit))
    assert results
    return results


def as_eager(program):
    """Make a test of a generator that takes a decorator: it must compile, and yield what it does eagerly."""

    def test():
        assert_same(run(program, strict), run(program, eager))

    return test


def compilations(jitted):
    return int(re.search(r"compiled (\d+) times$", jitted.explain())[1])


def way(jitted):
    """How the latest call ran: "whole", "deferred" or "eagerly"."""
    return re.search(r" runs (?:as a )?(whole|deferred|eagerly)", jitted.explain())[1]


def batch(seed, size=6):
    rng = np.random.default_rng(seed)
    return mg.tensor(rng.normal(size=(size, 4)), "float32"), mg.tensor(rng.integers(0, 3, size))


def training(optimizer=mg.optim.Adam, **settings):
    model = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3))
    opt = optimizer(model.parameters(), lr=0.05, **settings)

    def step(x, y):
        opt.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        opt.step()
        return loss

    def state():
        grads = [None if p.grad is None else p.grad.numpy().copy() for p in model.parameters()]
        saved = [model.state_dict(), opt.state_dict(), grads]
        return pytree.map_leaves(lambda x: x.numpy().copy() if isinstance(x, mg.Tensor) else x, saved)

    return SimpleNamespace(model=model, opt=opt, step=step, state=state)


def python(code):
    """The output of a fresh interpreter, which can import the tests' modules."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    here = Path(__file__).parent
    environment = {**os.environ, "PYTHONPATH": str(here.parent)}
    done = subprocess.run(command, cwd=here, env=environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.strip()
