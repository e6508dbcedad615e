"""Loops and branches. They are ops where a graph is built; `test_control.py` has the bodies that are hard."""

import numpy as np

import minigrad as mg

from .makers import FLOAT, ROW, Case, Data, N


def scanned(h, w, xs):
    return mg.scan(lambda h, x: (mg.sin(h * w + x), h * x), h, xs, reverse=True)


def scanned_in_numpy(h, w, xs):
    ys = np.empty_like(xs)
    for time in reversed(range(xs.shape[0])):
        h, ys[time] = np.sin(h * w + xs[time]), h * xs[time]
    return h, ys


def halved(x):
    return mg.while_loop(lambda x: (x * x).sum() > 1, lambda x: x / 2, x, max_steps=5)


def halved_in_numpy(x):
    while (x * x).sum() > 1:
        x = x / 2
    return x


def chosen(x):
    return mg.cond(x.sum() > 0, mg.sin, mg.square, x), mg.cond(x.sum() <= 0, mg.sin, mg.square, x)


def chosen_in_numpy(x):
    return (np.sin(x), x * x)[:: 1 if x.sum() > 0 else -1]


CASES = [
    Case("scan", scanned, scanned_in_numpy, [ROW, Data((4,), -1, 1), Data((N, 4))], **FLOAT),
    Case("while_loop", halved, halved_in_numpy, [Data((N, 4))], **FLOAT),
    Case("cond", chosen, chosen_in_numpy, [Data((N, 4))], **FLOAT),
]
