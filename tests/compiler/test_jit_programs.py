"""Random programs give the same results, state, logs and errors with `jit` as without, over several calls."""

import contextlib
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jit_checks import assert_same, eager

import minigrad as mg
from minigrad.compiler.frontend import budget

# `a` and `b` are vectors of three floats. The arguments are a tensor, indices, an array, a float and an integer.
PURE = [
    "a = mg.tanh(a + b)",
    "b = a * w - b",
    "a, b = b, a",
    "a = a[::-1] * own.gain",
    "b = b + (a * state).sum() / 9",
    "a = mg.where(a > rate, a, b)",
    "b = b * (1 - rate) + GAIN",
    "a = a + array",
    "b = b + (array * 2 - 1).astype('float32')",
    "a = a + mg.tensor(array - array.mean(), 'float32')",
    "a = a + table[n]",
    "b = b + table[n : n + 2].sum(0)",
    "a = a * b[i].sum() / 4",
    "b = b + a[(state[0] * 2).astype('int64') % 4]",
    "a = a + mg.random.uniform(size=3)",
    "b = b + mg.grad(lambda y: (y * y * w).sum())(a.detach()).detach()",
    "a = a + own.hidden",
    "b = b ** 2 / (1 + b * b)",
    "a = a.copy(); a[n % 3] = rate",
    "b = b + a[a > 0].sum()",
]
WRITES = [
    "state[...] = state / 2 + a.detach()",
    "state[n % 3] += 1",
    "table[n] = b.detach()",
    "table[i] = a.detach()",
    "x += 1",
    "optimizer.zero_grad(); (a * w).sum().backward(retain_graph=True); optimizer.step()",
    "(b * w).sum().backward(retain_graph=True)",
    "w.grad = None",
]
PYTHON = [
    "own.count += 1; a = a + own.count / 8",
    "own.hidden = b.detach() / 2",
    "own.is_on = not own.is_on",
    "own.is_on = True",
    "log.append(a.detach())",
    "log.append(b.sum().item())",
    "log.append(f'{n} {a.shape}')",
    "a = a + rng.normal()",
    "array[0] += 1",
    "b = b + np.sort(array).astype('float32')",
    "optimizer.param_groups[0]['lr'] *= 0.5",
    "b = b + 1 / rate",
]
HEADS = [
    "if a.sum() > 0.1:",
    "if own.is_on:",
    "if n > 1:",
    "if rate < 0.5:",
    "for _ in range(n):",
    "with mg.no_grad():",
]
HEADS += ["with contextlib.suppress(IndexError):"]
CHANGES = [
    "pass",
    "pass",
    "GAIN += 0.25",
    "own.gain *= -1",
    "own.is_on = not own.is_on",
    "own.hidden = own.hidden + 1",
    "state[...] = 0.5",
    "optimizer.param_groups[0]['lr'] = 0.05",
    "w.grad = None",
    "log.append(state.numpy())",
    "table = table * 2",
]


def indented(lines):
    return textwrap.indent("\n".join(lines), "    ")


def blocks(inner):
    body = st.lists(inner, min_size=1, max_size=3).map(indented)
    headed = st.builds("{}\n{}".format, st.sampled_from(HEADS), body)
    caught = st.builds("try:\n{}\nexcept (IndexError, ZeroDivisionError):\n{}".format, body, body)
    return headed | caught | st.just("if n == 2: raise KeyError(n)")


def bodies(statements):
    return st.lists(st.recursive(st.sampled_from(statements), blocks, max_leaves=3), min_size=1, max_size=6)


CALLS = st.lists(
    st.tuples(
        st.sampled_from(CHANGES),
        st.sampled_from([(0, 1), (2, -3), (1, 1), (0, 2), (0, 4)]),
        st.sampled_from([0.25, 0.25, 0.75, 0.0]),
        st.sampled_from([0, 0, 0, 1, 2, 3]),
    ),
    min_size=4,
    max_size=7,
)


def history(body, calls, jit):
    mg.random.seed(0)
    w = mg.tensor([0.5, -1.0, 0.25], requires_grad=True)
    names = {"mg": mg, "np": np, "contextlib": contextlib, "w": w, "GAIN": 0.5, "log": [], "__name__": "program"}
    names |= {"state": mg.zeros(3), "table": mg.arange(12.0).reshape(4, 3).copy() / 12, "rng": np.random.default_rng(0)}
    names |= {"own": SimpleNamespace(count=0, gain=0.5, is_on=False, hidden=mg.ones(3))}
    names |= {"optimizer": mg.optim.SGD([w], 0.1, momentum=0.5)}
    exec(f"def f(x, i, array, rate, n):\n{indented(['a, b = x * 1, x * w', *body, 'return a, b'])}", names)
    f, seen = jit(names["f"]), []
    for number, (change, indices, rate, n) in enumerate(calls):
        exec(change, names)
        x, array = mg.tensor([0.3, -0.7, number / 3]), np.float32([number / 4, 0.5, -1])
        try:
            seen.append(f(x, mg.tensor(indices), array, rate, n))
        except IndexError as error:  # after one that depends on the data, the state may differ
            return [*seen, str(error)]
        except (KeyError, ZeroDivisionError, RuntimeError, UserWarning) as error:
            seen.append(repr(error))
        tensors = [names[name].detach().copy() for name in ("w", "state", "table")]
        grad = None if w.grad is None else w.grad.copy()
        logged = [np.float32([each]) if type(each) is float else each for each in names["log"]]
        seen.append([x, array, *tensors, grad, {**vars(names["own"])}, logged, mg.random.get_state()])
    return seen


@pytest.mark.parametrize("examples", [25, pytest.param(600, marks=pytest.mark.large)])
@pytest.mark.parametrize("statements", [PURE + WRITES, PURE + WRITES + PYTHON], ids=["tensors", "python"])
def test_a_random_program(statements, examples, monkeypatch):
    @settings(max_examples=examples)
    @given(bodies(statements), CALLS, st.sampled_from([99, budget._FREE]))
    def check(body, calls, free):
        monkeypatch.setattr(budget, "_FREE", free)  # so that later calls compile too
        assert_same(history(body, calls, mg.jit), history(body, calls, eager), 1e-3, 1e-4)

    check()
