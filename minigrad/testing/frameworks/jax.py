"""The adapter for JAX."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, partialmethod
from importlib import import_module
from typing import Any

import numpy as np

from ...core.op import Array
from .base import Flat, Framework, Pass, Slot, Use, caller_outside, is_inexact, package_of


class Jax(Framework):
    name = "JAX"
    features = frozenset({"forward mode", "immutable"})

    def __init__(self) -> None:
        self._jax = sys.modules["jax"]

    def is_own(self, leaf: Any) -> bool:
        return isinstance(leaf, self._jax.Array)

    def slot(self, name: str, leaf: Any) -> Slot:
        return Slot(name)

    def from_numpy(self, array: Array, slot: Slot) -> Array:
        return self._jax.device_put(array.copy())

    def running(self, slots: Sequence[Slot], variables: Sequence[Array]) -> AbstractContextManager[Any]:
        return nullcontext()

    @contextmanager
    def watching(self, note: Callable[[Use], None]) -> Iterator[None]:
        def call(op: Any, original: Callable[..., Any], rule: str, /, *args: Any, **kwargs: Any) -> Any:
            leaves, structure = jax.tree.flatten((args, kwargs))
            traced = [at for at, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)]
            name, line = getattr(op, "__name__", type(op).__name__), caller_outside("jax")

            def arrived(*values: Array) -> None:  # under `vmap`, for each example
                given = dict(zip(traced, map(jax.numpy.asarray, values)))
                args, kwargs = jax.tree.unflatten(structure, [given.get(at, x) for at, x in enumerate(leaves)])
                needed, is_custom = list(filter(is_inexact, given.values())), package_of(op) != "jax"
                note(Use(name, f"the {rule} rule of {name}", line, partial(op, **kwargs), args, needed, is_custom))

            if traced:
                jax.debug.callback(arrived, *[leaves[at] for at in traced])
            return original(op, *args, **kwargs)

        jax = self._jax
        with ExitStack() as stack, jax.disable_jit():  # a compiled function calls no Python
            for kind in jax.custom_vjp, jax.custom_jvp:
                stack.callback(setattr, kind, "__call__", kind.__call__)
                kind.__call__ = partialmethod(call, kind.__call__, kind.__name__)
            yield
            jax.effects_barrier()

    def knows_needs(self, f: Flat, inputs: Sequence[Array]) -> bool:
        """Only a rule that asks for symbolic zeros can, or a user's primitive. Each combination costs a compilation."""
        extensions = import_module("jax.extend.core")
        known = {each.name for each in vars(extensions.primitives).values() if isinstance(each, extensions.Primitive)}
        try:
            programs = [self._jax.make_jaxpr(f)(inputs).jaxpr]
        except Exception:  # it branches on values, so it is not compiled either
            return True
        for program in programs:  # grows as it goes
            if any(each.primitive.name not in known or each.params.get("symbolic_zeros") for each in program.eqns):
                return True
            programs += extensions.subjaxprs(program)
        return False

    def pullback(self, f: Flat, inputs: Sequence[Array], how: Pass) -> tuple[list[Array], Flat]:
        outputs, pull = self._jax.vjp(_of_some(f, inputs, how.needed, how.used), *[inputs[at] for at in how.needed])
        return outputs, lambda grads: _conjugates(pull(_conjugates(grads)))

    def pushforward(self, f: Flat, inputs: Sequence[Array], tangents: dict[int, Array]) -> Sequence[Array]:
        primals = [inputs[at] for at in tangents]
        return list(self._jax.jvp(_of_some(f, inputs, list(tangents)), primals, list(tangents.values()))[1])


def _of_some(f: Flat, inputs: Sequence[Array], varied: Sequence[int], used: Sequence[int] | None = None) -> Any:
    def function(*values: Array) -> list[Array]:
        given = dict(zip(varied, values))
        outputs = f([given.get(at, x) for at, x in enumerate(inputs)])
        return outputs if used is None else [outputs[at] for at in used]

    return function


def _conjugates(arrays: Sequence[Array]) -> list[Array]:
    """JAX's complex gradients are the conjugates of PyTorch's."""
    return [x.conj() if np.dtype(x.dtype).kind == "c" else x for x in arrays]
