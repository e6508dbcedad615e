"""Back ends fall back on the `decompose` of an elementwise op for which they have no rule."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx_checks import assert_agrees, exported

import minigrad as mg
from minigrad.compiler.cpu import rules
from minigrad.ops.elementwise.family import Inexact


class Versine(Inexact):
    def compute(self, x):
        return 1 - np.cos(x)

    def decompose(self, x):
        return 2 * np.square(np.sin(x / 2))


def function(x):
    return Versine()(x + 1) * x


def data(dtype):
    return np.linspace(-3, 3, 12).reshape(3, 4).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_native_code_takes_the_formula(dtype, monkeypatch):
    compiled, x = mg.jit(function, strict=True), data(dtype)
    compiled(mg.tensor(-x))
    monkeypatch.setattr(Versine, "compute", None)  # so that a call of NumPy would fail
    assert_allclose(compiled(mg.tensor(x)).numpy(), (1 - np.cos(x + 1)) * x, atol=1e-6, strict=True)


def test_a_rule_comes_before_the_formula(monkeypatch):
    monkeypatch.setitem(rules.ELEMENTWISE, Versine, lambda x: 1 - x.intrinsic("cos"))
    monkeypatch.setattr(Versine, "decompose", lambda self, x: pytest.fail("it was decomposed"))
    compiled, x = mg.jit(function, strict=True), data("float64")
    compiled(mg.tensor(-x))
    assert_allclose(compiled(mg.tensor(x)).numpy(), (1 - np.cos(x + 1)) * x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_onnx_takes_the_formula(dtype):
    x = data(dtype)
    graph = mg.Graph.trace(function, mg.tensor(x[:2]), input_names=["x"], dynamic_axes={"x": {0: "n"}})
    assert_agrees(exported(graph), [x], mg.tensor((1 - np.cos(x + 1)) * x))
