"""Compiling a call that was seen to be closed. Having no side effects, it can run again under a tracer."""

from collections.abc import Callable, Container, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from ....autograd.modes import holding
from ....autograd.trace import TRACE
from ....core import pytree
from ....core.cpython import frame_at
from ....core.threads import LOCK
from ....ops.base.broadcasts import keeping_broadcast
from ....tensors.tensor import Tensor
from ...cpu import cores
from ..arguments import Arguments
from .arrays import ArrayArgument, Unsupported, is_data, real
from .call import Compiled, compile_call
from .effects import Effects
from .floats import FloatArgument, FloatUses
from .guards import ITEM, TYPE
from .tracer import Tracer
from .watch import Watch, is_rearranged

NOT_RUN = object()


class Attempt(NamedTuple):
    compiled: Compiled | None
    denial: str | None
    result: Any = NOT_RUN  # unless the traced run has to stand, since another thread has built on its writes


def outline(result: Any) -> Any:
    """A result without its values, by which to tell that two runs gave the same kind."""
    leaves, structure = pytree.flatten(result)
    return structure, [(x.shape, x.dtype) if isinstance(x, Tensor) else x.__class__ for x in leaves]


def _with_proxies(tracer: Tracer, arguments: Arguments, floats: FloatUses) -> Arguments:
    def proxy(position: int, leaf: Any) -> Any:
        if is_data(leaf):
            tracer.has_array_arguments = True
            return ArrayArgument(leaf, tracer.new_input(keeping_broadcast(np.ndarray.copy, leaf)))
        if type(leaf) is float:
            return FloatArgument(leaf, tracer.new_input(np.array(leaf)), floats, position)
        return leaf

    return arguments.with_leaves([proxy(*each) for each in enumerate(arguments.leaves)])


def _containers(tree: Any, leaves: Container[int] = ()) -> Iterator[int]:
    """The ids of the lists, dicts and dataclasses in a pytree."""
    if (children := pytree.branches(tree)) is not None and id(tree) not in leaves:
        yield from () if isinstance(tree, tuple) else [id(tree)]
        for child in children.values():
            yield from _containers(child, leaves)


def _has_other_keys(structure: pytree.Structure) -> bool:
    """Whether a dict has keys other than strings, of which equal ones can differ, as 1 and 1.0 do."""
    _, keys, children = structure or (None, None, ())
    return any(type(key) is not str for key in keys or ()) or any(map(_has_other_keys, children))


def _obstacle(arguments: Arguments, watch: Watch) -> str | None:
    """Why a compiled call could not tell these arguments from others."""
    arrays = [id(x) for x in arguments.leaves if is_data(x)]
    if id(type) in watch.reach.seen and (arrays or float in map(type, arguments.leaves)):
        return "it uses type, and is given an array or a float"
    if len(set(arrays)) < len(arrays):
        return "it is given one array twice"
    if shared := {*map(type, arguments.records)} & {*map(type, watch.reach.seen.values())}:
        return f"it is given a {shared.pop().__name__}, and can reach one that may be the same object"
    return "it is given a dict whose keys are not strings" if _has_other_keys(arguments.structure) else None


def compile_whole(
    function: Callable[..., Any], arguments: Arguments, watch: Watch, expected: Any, backward: Any
) -> Attempt:
    """Trace and compile a call whose first run has been undone, and had a result with the `expected` outline."""
    if denial := _obstacle(arguments, watch):
        return Attempt(None, denial)
    reach, floats, result, effects = watch.reach, FloatUses(), NOT_RUN, None
    with closing(Tracer(frame_at())) as tracer:
        for tensor in reach.tensors if reach.asks_about_history else ():
            tracer.hold(tensor)
        try:
            with holding(TRACE, tracer):
                given = _with_proxies(tracer, arguments, floats)
                try:
                    with watch.again():
                        result = function(*given.args, **given.kwargs)
                finally:
                    if change := watch.first_change():  # it has stored a proxy where an equal value was
                        tracer.refuse(change)
                        reach.guards.restore()
                made, older = (
                    list(_containers(result)),
                    {*_containers(given[:2], {*map(id, given.leaves)}), *reach.seen},
                )
                if len(set(made) - older) < len(made) or is_rearranged(given):
                    tracer.refuse("it returns or changes a list or dict that is held elsewhere")
                if outline(result) != expected:
                    tracer.refuse("its result depends on its arguments being arrays")
                with LOCK:
                    effects = Effects(tracer, arguments.leaves, reach.tensors, result)
        except (Unsupported, Exception) as error:  # the call is made again, and then raises for itself
            tracer.refuse(str(error))
        except BaseException:
            tracer.undo()
            raise
        with LOCK:
            if effects and not tracer.is_alone():
                return Attempt(None, "another thread overtook it", pytree.map_leaves(real, result))
            tracer.undo()
            if tracer.denial or not effects:
                return Attempt(None, tracer.denial)
            effects.forget_traced_data()
            reach.guards.add("the number of threads", ITEM, cores.setting, "threads")
            for tensor, path in reach.convertible.items():
                if tensor not in tracer.held:  # no op has read it, but the code may have asked for its type
                    reach.guards.add(f"the type or device of {path}", TYPE, tensor)
            return Attempt(compile_call(tracer, effects, reach.guards, arguments, floats, backward), None)
