"""The function under test, as a map from one float64 vector to another, whatever its framework and types."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...core import dtypes
from ...core.dtypes import DType
from ...core.op import Array
from ..frameworks.base import BrokenRule, Flat, Framework, Pass, Slot

Vector: TypeAlias = NDArray[Any]

_COMPLEX = np.dtype(np.complex128)


class OutOfEvaluations(BaseException):
    """Raised in place of one call too many. It is no `Exception`, since those mean "outside the domain"."""


def epsilon(dtype: DType) -> float:
    return 2.0**-7 if dtype.name == "bfloat16" else max(float(np.finfo(dtype).eps), 2.0**-52)


def norm(v: Vector) -> float:
    """The Euclidean norm, without overflow."""
    largest = float(np.max(abs(v), initial=0))
    return largest * math.sqrt(np.sum(np.square(v / largest))) if 0 < largest < math.inf else largest


def signed(rng: np.random.Generator, size: int) -> Vector:
    """Random numbers from 1/2 to 1 in size, so that every element counts."""
    draws = rng.uniform(-0.5, 0.5, size)
    return draws + np.copysign(0.5, draws)


def only(vector: Vector, elements: Any) -> Vector:
    """The vector with zeros for its other elements."""
    result = np.zeros_like(vector)
    result[elements] = vector[elements]
    return result


def worst_element(vector: Vector, badness: Callable[[Vector], float]) -> int:
    """Bisect the elements that are not zero, keeping the worse half. NaN is the worst."""
    elements = np.flatnonzero(vector)
    while elements.size > 1:
        elements = max(np.array_split(elements, 2), key=lambda half: np.nan_to_num(badness(half), nan=np.inf))
    return int(elements[0]) if elements.size else 0


def _wide(array: Array) -> DType:
    return _COMPLEX if array.dtype.kind == "c" else dtypes.float64


def join(arrays: Sequence[Array]) -> Vector:
    """All elements in one vector. A complex one takes two places."""
    parts: list[Vector] = [x.astype(_wide(x), order="C").reshape(-1).view(np.float64) for x in arrays]
    return parts[0] if len(parts) == 1 else np.concatenate([np.zeros(0), *parts])


class Layout:
    """Where several arrays lie in one vector."""

    def __init__(self, arrays: Sequence[Array], names: Sequence[str]) -> None:
        self.arrays, self.names, self.values = arrays, names, join(arrays)
        self._wide = list(map(_wide, arrays))
        self._sizes = [array.size * wide.itemsize // 8 for array, wide in zip(arrays, self._wide)]
        self.parts = [slice(*ends) for ends in pairwise([0, *accumulate(self._sizes)])]
        self.eps = self.per_array([epsilon(array.dtype) for array in arrays])

    def per_array(self, numbers: Sequence[float]) -> Vector:
        return np.repeat(numbers, self._sizes)

    def largest(self, vector: Vector) -> Vector:
        """For each element, the largest finite magnitude in its array."""
        sizes = np.where(np.isfinite(vector), abs(vector), 0)
        return self.per_array([np.max(sizes[part], initial=0) for part in self.parts])

    def split(self, vector: Vector) -> list[Array]:
        each = zip(self.parts, self._wide, self.arrays)
        return [vector[part].view(wide).astype(like.dtype).reshape(like.shape) for part, wide, like in each]

    def join(self, arrays: Sequence[Array | None]) -> Vector:
        """The vector of some arrays that are shaped as these, with zeros for `None`."""
        filled = [np.zeros(like.shape) if x is None else x for x, like in zip(arrays, self.arrays)]
        return join([(x if wide.kind == "c" else x.real).astype(wide) for x, wide in zip(filled, self._wide)])

    def conjugate(self, vector: Vector) -> Vector:
        return join([vector[part].view(wide).conj() for part, wide in zip(self.parts, self._wide)])

    def rounded(self, vector: Vector) -> Vector:
        return join(self.split(vector))

    def spacing(self, vector: Vector) -> Vector:
        """The gap from each element to the next number of its type."""
        smallest = [np.finfo(a.dtype if a.dtype.kind in "fc" else dtypes.float32).tiny for a in self.arrays]
        binades: Vector = np.maximum(2.0 ** np.floor(np.log2(abs(vector))), self.per_array(smallest))
        return np.asarray(self.eps * binades)

    def find(self, element: int) -> tuple[int, tuple[int, ...]]:
        """Which array an element of the vector belongs to, and its index there."""
        at = next(at for at, part in enumerate(self.parts) if element < part.stop)
        place = (element - self.parts[at].start) * 8 // self._wide[at].itemsize
        return at, tuple(map(int, np.unravel_index(place, self.arrays[at].shape)))

    def label(self, element: int) -> str:
        at, index = self.find(element)
        half = (".real", ".imag")[(element - self.parts[at].start) % 2] if self._wide[at].kind == "c" else ""
        return self.names[at] + (str(list(index)) if index else "") + half


@dataclass(eq=False)
class Subject:
    """A function under test. The gradient of `differentiated` must be the derivative of `measured`, usually itself."""

    framework: Framework
    differentiated: Flat
    measured: Flat
    arrays: Sequence[Array]
    slots: Sequence[Slot]
    output_names: Sequence[str]
    noise: float = 0.0  # the relative accuracy of the function and its gradient, if worse than their rounding
    is_metered: bool = False  # whether the calls of the function are counted, and may run out
    grads_start: int | None = None  # in a derivative, the first element of the inputs that is a `grad`

    def __post_init__(self) -> None:
        # By way of the framework, which may narrow them: JAX does, without 64-bit mode.
        arrays = [self.framework.to_numpy(self.framework.from_numpy(array, Slot(""))) for array in self.arrays]
        self.inputs = Layout(arrays, [slot.name for slot in self.slots])
        self.x = self.inputs.values

    @cached_property
    def outputs(self) -> Layout:
        return Layout(self.run(), self.output_names)

    @cached_property
    def eps(self) -> float:
        """Of the narrowest type among the inputs and outputs."""
        return float(np.max(np.concatenate([self.inputs.eps, self.outputs.eps]), initial=0))

    @cached_property
    def plain(self) -> Pass:
        """The pass in which everything has a gradient."""
        return Pass(range(len(self.slots)), range(len(self.output_names)))

    def variables(self, arrays: Sequence[Array], needed: Collection[int] | None = None) -> list[Array]:
        """The inputs of one run, which must lie within `framework.isolated()`."""
        each = enumerate(zip(arrays, self.slots))
        return [self.framework.variable(x, slot, needed is None or at in needed) for at, (x, slot) in each]

    def run(self, arrays: Sequence[Array] | None = None, f: Flat | None = None) -> list[Array]:
        """The results of a real call, by default at the user's point."""
        with self.framework.isolated():
            results = (f or self.measured)(self.variables(arrays or self.inputs.arrays))
            return list(map(self.framework.to_numpy, results))

    @cached_property
    def _run_at(self) -> Flat:
        if self.is_metered:
            return self.run
        return self.framework.shortcut(self.measured, self.run, self.inputs.arrays, self.slots)

    def forward(self, x: Vector) -> Vector:
        """The outputs at `x`: 0 for those not finite at the user's point, and all NaN outside the function's domain."""
        center = self.outputs.values
        try:
            values = join(self._run_at(self.inputs.split(x))).reshape(center.shape)
        except Exception:
            return np.full_like(center, np.nan)
        values[self._not_finite] = 0
        return values

    @cached_property
    def _not_finite(self) -> Vector:
        return np.flatnonzero(~np.isfinite(self.outputs.values))

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        """A block for one pass, in which an error is that of the rule."""
        try:
            with self.framework.isolated():
                yield
        except BrokenRule:
            raise
        except Exception as error:
            raise BrokenRule(f"backward raised {type(error).__name__}: {error}") from error

    def grads(self, cotangent: Vector) -> list[Array]:
        return [self.framework.from_numpy(array, Slot("")) for array in self.outputs.split(cotangent)]

    def collected(self, answer: Sequence[Array | None], needed: Sequence[int]) -> list[Array | None]:
        """What a pullback has given for the needed inputs, as a NumPy array or `None` for each input."""
        found: list[Array | None] = [None] * len(self.slots)
        for at, each in zip(needed, answer):
            like, gradient = self.inputs.arrays[at], None if each is None else self.framework.to_numpy(each)
            if gradient is not None and gradient.shape != like.shape:
                hint = "; a sum over the broadcast axes is missing" if gradient.size > like.size else ""
                hint = "; it looks transposed" if gradient.shape == like.shape[::-1] else hint
                raise BrokenRule(f"backward returned shape {gradient.shape} for shape {like.shape}{hint}", at)
            found[at] = gradient
        return found

    def gradients(self, x: Vector, cotangent: Vector) -> list[Array | None]:
        grads = self.grads(cotangent)
        with self.differentiating():
            _, pull = self.framework.pullback(self.differentiated, self.variables(self.inputs.split(x)), self.plain)
            return self.collected(pull(grads), self.plain.needed)

    def backward(self, x: Vector, cotangent: Vector) -> Vector:
        return self.inputs.join(self.gradients(x, cotangent))

    def cotangent(self, weights: Vector) -> Vector:
        """These weights of the outputs as a `grad` can hold them, with none for outputs that are not finite."""
        return self.outputs.rounded(np.where(np.isfinite(self.outputs.values), weights, 0))

    def scales(self, x: Vector) -> list[Vector]:
        """How far each element may move: by its own size, by what is typical of its array, or by at least 1."""
        own = np.where(np.isfinite(x), abs(x), 0)
        sizes = [own[part][own[part] > 0] for part in self.inputs.parts]
        typical = self.inputs.per_array([float(np.median(size)) if size.size else 1.0 for size in sizes])
        return [np.isfinite(x) * np.maximum(own, least) for least in (0, typical, 1)]

    def derivative(self, rng: np.random.Generator) -> "Subject":
        """The backward pass, as a function of the inputs and the incoming gradients."""
        count, framework, how = len(self.slots), self.framework, self.plain._replace(recorded=True)

        def backward_of(f: Flat) -> Flat:
            def backward(both: Sequence[Array]) -> list[Array]:
                found = framework.pullback(f, both[:count], how)[1](both[count:])
                zeros = [framework.from_numpy(np.zeros(x.shape, x.dtype), Slot("")) for x in self.inputs.arrays]
                return [zero if each is None else each for each, zero in zip(found, zeros)]

            return backward

        return replace(
            self,
            differentiated=backward_of(self.differentiated),
            measured=backward_of(self.measured),
            arrays=[*self.inputs.arrays, *self.outputs.split(signed(rng, self.outputs.values.size))],
            slots=[*self.slots, *[Slot(f"grad of {name}") for name in self.output_names]],
            grads_start=self.x.size,
            output_names=[f"the gradient of {slot.name}" for slot in self.slots],
        )

    def widened(self) -> "Subject":
        """This subject with its inputs in float64."""
        return replace(self, arrays=[array.astype(_wide(array)) for array in self.inputs.arrays])
