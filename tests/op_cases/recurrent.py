"""The loops of recurrent layers. `test_recurrent.py` holds the layers themselves to PyTorch."""

import numpy as np
from scipy.special import expit

from minigrad.ops.base.operands import cast, widen
from minigrad.ops.neural.recurrent import Elman, Gru, Lstm

from .makers import FLOAT, Case, Data, N


def elman(h, x, weight):
    return (np.tanh(x + h @ weight.T),)


def gru(h, x, weight, bias):
    (x_r, x_z, x_n), (h_r, h_z, h_n) = np.split(x, 3, 1), np.split(h @ weight.T + bias, 3, 1)
    z = expit(x_z + h_z)
    return ((1 - z) * np.tanh(x_n + expit(x_r + h_r) * h_n) + z * h,)


def lstm(h, c, x, weight):
    i, f, g, o = np.split(x + h @ weight.T, 4, 1)
    c = expit(f) * c + expit(i) * np.tanh(g)
    return expit(o) * np.tanh(c), c


def loop(op, step, gates, *fixed):
    count = op._states

    def function(*inputs):
        return cast(op(*map(widen, inputs))[0], inputs[0].dtype)

    def reference(*inputs):
        states, x, out = inputs[:count], inputs[count], {}
        for time in sorted(range(len(x)), reverse=op.reverse):
            states = step(*states, x[time], *inputs[count + 1 :])
            out[time] = states[0]
        return np.stack([out[time] for time in range(len(x))])

    inputs = [Data((N, 2), -1, 1)] * count + [Data((2, N, 2 * gates)), Data((2 * gates, 2), -1, 1), *fixed]
    return Case(f"loop {op._name}", function, reference, inputs, **FLOAT)


CASES = [loop(Elman(False, False), elman, 1), loop(Gru(True), gru, 3, Data((6,))), loop(Lstm(False), lstm, 4)]
