"""A probe that passes skips Python's own test, so each must fail on every change that that test would see."""

import sys

import numpy as np
import pytest

import minigrad as mg
from minigrad.compiler.frontend.whole.guards import CELL, CODE, ENTRY, Guards
from minigrad.compiler.frontend.whole.probes import Probes
from minigrad.core.cpython import CAN_READ_OBJECTS

pytestmark = [pytest.mark.native, pytest.mark.skipif(not CAN_READ_OBJECTS, reason="objects have another layout")]


def passing(probes):
    run = probes.compiled()
    return lambda: run() == len(probes)


def watching(tensor, owners=0):
    probes = Probes()
    probes.at(tensor).slot(mg.Tensor, "_data").is_array((2, 3), np.dtype(np.float32), owners=owners)
    return passing(probes)


@pytest.mark.parametrize(
    "other",
    [
        np.zeros((3, 2), "f"),
        np.zeros((2, 4), "f"),
        np.zeros((2, 3, 1), "f"),
        np.zeros(2, "f"),
        np.zeros((), "f"),
        np.zeros((2, 3), "i"),
        np.zeros((2, 3), ">f"),
        np.zeros((2, 3), "f", order="F"),
        np.broadcast_to(np.zeros(3, "f"), (2, 3)),
        np.ma.zeros((2, 3), "f"),
        None,
    ],
)
def test_only_an_array_of_the_same_form_passes(other):
    x = mg.zeros((2, 3))
    passes = watching(x)
    x._data = other
    assert not passes()
    x._data = np.ones((4, 3), "f")[2:]
    assert passes()


@pytest.mark.parametrize("share", [mg.Tensor.numpy, mg.Tensor.detach, lambda x: x[0], lambda x: x._data])
def test_an_array_is_alone_only_while_nothing_else_can_see_it(share):
    x = mg.tensor(np.zeros((2, 3), "f"))
    passes, other = watching(x, owners=1), share(x)
    assert not passes()
    del other
    assert passes()
    x._data = np.ones((4, 3), "f")[2:]
    assert not passes()


def test_a_call_runs_on_the_arrays_that_were_probed():
    def meddle(frame, event, function):  # as another thread could, at any call after the probes
        if event == "c_call" and function.__name__ == "isdisjoint":
            w._data = np.broadcast_to(np.arange(4, dtype="f")[:1], 4)

    w, x = mg.ones(4), mg.ones(4)
    f = mg.jit(lambda x: w * x, strict=True)
    f(x)
    sys.setprofile(meddle)
    try:
        result = f(x)
    finally:
        sys.setprofile(None)
    assert (result.tolist(), w.tolist()) == ([1] * 4, [0] * 4)


@pytest.mark.parametrize(
    "change",
    [
        "table['a'] = 1.0",  # equal, but not the same
        "table['c'] = table.pop('a')",
        "table['c'] = 0",
        "table.clear()",
        "scope['absent'] = None",
        "items[1] = True",
        "items.clear()",
        "items.append(0)",
        "cell.cell_contents = 0",
        "del cell.cell_contents",
        "function.__code__ = function.__code__.replace()",
    ],
)
def test_a_guard_that_has_changed_fails_its_probe(change):
    table, items, scope = {"a": 1, "b": 2}, [0, 1], {}

    def function():
        return table

    guards, probes, cell = Guards(), Probes(), function.__closure__[0]
    guards.add_items("table", table)
    guards.add_items("items", items)
    guards.add("absent", ENTRY, scope, "absent")
    guards.add("cell", CELL, cell)
    guards.add("code", CODE, function)
    assert not guards.probe(probes)[1]
    passes, scope["other"] = passing(probes), 0
    assert passes()
    exec(change)
    assert not passes() and any(guards.changes())
