"""Random bodies, in random nests of loops and branches, against the same as plain Python."""

import textwrap

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jit_checks import assert_same, eager, strict, way
from plain_loops import plain

import minigrad as mg

# `a` and `b` are 3 by 3, `n` is an integer, and `x` is a row. `w` has a gradient; `total` is a buffer from outside.
LINES = [
    "a = mg.tanh(a @ w + x)",
    "a, b = b, a",
    "a, b = b.T, a[::-1]",
    "b = b - b.mean(0) + a / 3",
    "a = mg.nn.functional.softmax(a + b.T, 0)",
    "b = mg.cumsum(mg.sin(b), 0) * w / 3",
    "a = a / 2 + b[n % 3]",
    "a = a.copy(); a[n % 3] = x * w[0]",
    "b = b.copy(); b[:, 1] += a[2] / 2",
    "n = n + (a.sum(1).argmax() + 1)",
    "n = n * 3 % 7",
    "b = mg.linalg.solve(4 * mg.eye(3, dtype=a.dtype) + mg.tanh(a), b)",
    "a = a + mg.grad(lambda q: mg.sin(q @ w).sum())(b) / 3",
    "a = a * b.detach().cos()",
    "b = mg.ones_like(b)",
    "b = b + mg.sort(a.flatten().repeat(2)).values[::2].reshape(3, 3) / 4",
]
EFFECTS = ["a = a + mg.random.uniform(size=3)", "total[...] = total / 2 + a.detach()[0]", "b = b + total"]


def function(name, parameters, start, lines, result):
    return f"def {name}({parameters}):\n" + textwrap.indent("\n".join([start, *lines, f"return {result}"]), "    ")


def scan(lines, steps, options):
    body = function("body", "carry, x", "a, b, n = carry", lines, "(a, b, n), a[0] * n")
    call = f"(a, b, n), ys = flow.scan(body, (a, b, n), xs[:{steps}], {options})"
    return "\n".join([body, call, *["b = b + mg.sin(ys * xs[:len(ys)]).sum(0) / 4"] * (steps > 0)])


def while_loop(lines):
    body = function("body", "state", "a, b, n, left = state", lines, "a, b, n, left - 1")
    return f"{body}\na, b, n, _ = flow.while_loop(lambda s: s[3] > 0, body, (a, b, n, n % 3), max_steps=2)"


def cond(first, second):
    branches = [function(*each, "a, b, n") for each in (("f", "a, b, n", "", first), ("g", "a, b, n", "", second))]
    return "\n".join([*branches, "a, b, n = flow.cond(n % 2, f, g, a, b, n)"])


def programs(lines):
    def nests(inner):
        block, options = st.lists(inner, max_size=3), st.sampled_from(["", "reverse=True", "checkpoint=True"])
        scans = st.builds(scan, block, st.sampled_from([0, 1, 2, 5]), options)
        return scans | st.builds(while_loop, block) | st.builds(cond, block, block)

    return nests(st.recursive(st.sampled_from(lines), nests, max_leaves=4))


def made(source, flow):
    rng = np.random.default_rng(0)
    names = {"mg": mg, "flow": flow, "xs": mg.tensor(rng.normal(size=(5, 3))), "total": mg.zeros(3, mg.float64)}
    exec(function("run", "a, w, n", "b, x = a * w, xs[0]", [source], "(a * mg.cos(b)).sum(), (b, n)"), names)
    return mg.value_and_grad(names["run"], (0, 1), has_aux=True), names["total"]


def examples(count):
    return pytest.mark.parametrize("examples", [count, pytest.param(20 * count, marks=pytest.mark.large)])


A, N = mg.tensor(np.random.default_rng(1).normal(size=(4, 3, 3))), mg.tensor([1, 2, 0])


@examples(20)
def test_under_jit(examples):
    @settings(max_examples=examples, phases=[Phase.generate])  # shrinking would take minutes
    @given(programs(LINES + EFFECTS))
    def check(source):
        results = []
        for flow, jit in (plain, eager), (mg, eager), (mg, strict):
            mg.random.seed(0)
            f, total = made(source, flow)
            f = jit(f)
            results.append([(f(a, A[3], n), total.copy(), mg.random.get_state()) for a, n in zip(A, N)])
        assert way(f) == "whole" or "different tensors" in f.explain(), f.explain()
        assert_same(results[1:], results[:1] * 2, 1e-6, 1e-7)

    check()


@examples(10)
def test_under_vmap(examples):
    @settings(max_examples=examples, phases=[Phase.generate])  # shrinking would take minutes
    @given(programs(LINES), st.sampled_from([eager, strict]))
    def check(source, jit):
        (one, _), (f, _) = made(source, plain), made(source, mg)
        expected = [one(a, A[3], n) for a, n in zip(A, N)]
        (value, (b, n)), grads = jit(mg.vmap(f, (0, None, 0)))(A[:3], A[3], N)
        assert_same([((value[i], (b[i], n[i])), (grads[0][i], grads[1][i])) for i in range(3)], expected, 1e-6, 1e-7)

    check()
