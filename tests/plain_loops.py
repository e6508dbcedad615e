"""`scan`, `while_loop` and `cond`, as the plain Python that they stand for."""

from types import SimpleNamespace

import minigrad as mg
from minigrad.core import pytree


def copied(tree):
    return pytree.map_leaves(lambda x: x if x is None else mg.asarray(x).copy(), tree)


def scan(f, init, xs=None, length=None, reverse=False, checkpoint=False):
    carry, ys = copied(init), {}
    times = range(length if xs is None else len(pytree.flatten(xs)[0][0]))
    for time in reversed(times) if reverse else times:
        carry, ys[time] = copied(f(carry, pytree.map_leaves(lambda x, time=time: x if x is None else x[time], xs)))
    if not times:
        return carry, None
    columns = zip(*[pytree.flatten(ys[time])[0] for time in times])
    return carry, pytree.unflatten(pytree.flatten(ys[0])[1], [None if y[0] is None else mg.stack(y) for y in columns])


def while_loop(condition, body, init, max_steps=None):
    state = copied(init)
    while condition(state):
        state = copied(body(state))
    return state


def cond(predicate, if_true, if_false, *operands):
    return copied(if_true(*operands) if predicate else if_false(*operands))


plain = SimpleNamespace(scan=scan, while_loop=while_loop, cond=cond)
