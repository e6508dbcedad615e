"""The function under test, as a map from one float64 vector to another, whatever its framework and types."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...core import dtypes
from ...core.dtypes import DType
from ...core.op import Array
from .frameworks import Flat, Framework
from .report import BrokenBackward

Vector: TypeAlias = NDArray[Any]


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


def join(arrays: Sequence[Array]) -> Vector:
    return np.concatenate([np.zeros(0), *[np.ravel(array).astype(np.float64) for array in arrays]])


class Layout:
    """Where several arrays lie in one vector."""

    def __init__(self, arrays: Sequence[Array], names: Sequence[str]) -> None:
        self.arrays, self.names, self.values = arrays, names, join(arrays)
        self.parts = [slice(*ends) for ends in pairwise([0, *accumulate(array.size for array in arrays)])]
        self.eps = self.per_array([epsilon(array.dtype) for array in arrays])

    def per_array(self, numbers: Sequence[float]) -> Vector:
        return np.repeat(numbers, [array.size for array in self.arrays])

    def split(self, vector: Vector) -> list[Array]:
        return [vector[part].astype(like.dtype).reshape(like.shape) for part, like in zip(self.parts, self.arrays)]

    def rounded(self, vector: Vector) -> Vector:
        return join(self.split(vector))

    def spacing(self, vector: Vector) -> Vector:
        """The gap from each element to the next number of its type."""
        smallest = [np.finfo(dtypes.float32 if a.dtype.kind != "f" else a.dtype).tiny for a in self.arrays]
        binades: Vector = np.maximum(2.0 ** np.floor(np.log2(abs(vector))), self.per_array(smallest))
        return np.asarray(self.eps * binades)

    def find(self, element: int) -> tuple[int, tuple[int, ...]]:
        """Which array an element of the vector belongs to, and its index there."""
        at = next(at for at, part in enumerate(self.parts) if element < part.stop)
        return at, tuple(map(int, np.unravel_index(element - self.parts[at].start, self.arrays[at].shape)))

    def label(self, element: int) -> str:
        at, index = self.find(element)
        return self.names[at] + (str(list(index)) if index else "")


class Subject:
    """A function under test. The gradient of `differentiated` must be the derivative of `measured`, usually itself."""

    def __init__(
        self, framework: Framework, differentiated: Flat, measured: Flat, arrays: Sequence[Array], names: Sequence[str]
    ) -> None:
        self.framework, self.differentiated, self.measured = framework, differentiated, measured
        # By way of the framework, which may narrow them: JAX does, without 64-bit mode.
        self.inputs = Layout([framework.to_numpy(framework.from_numpy(array)) for array in arrays], names)
        self.x = self.inputs.values

    @cached_property
    def outputs(self) -> Layout:
        arrays = self.run()
        return Layout(arrays, ["output"] if len(arrays) == 1 else [f"outputs[{at}]" for at in range(len(arrays))])

    def native(self, layout: Layout, vector: Vector) -> list[Array]:
        return [self.framework.from_numpy(array) for array in layout.split(vector)]

    def run(self) -> list[Array]:
        """The results of a real call at the user's point."""
        return self.framework.on_arrays(self.measured)(self.inputs.arrays)

    @cached_property
    def _run_at(self) -> Flat:
        return self.framework.for_many_calls(self.measured, self.inputs.arrays)

    def forward(self, x: Vector) -> Vector:
        """The outputs at `x`: 0 for those not finite at the user's point, and all NaN outside the function's domain."""
        center = self.outputs.values
        try:
            return np.where(np.isfinite(center), join(self._run_at(self.inputs.split(x))).reshape(center.shape), 0)
        except Exception:
            return np.full_like(center, np.nan)

    def backward(self, x: Vector, cotangent: Vector) -> Vector:
        inputs, grads = self.native(self.inputs, x), self.native(self.outputs, cotangent)
        try:
            answer = self.framework.vjp(self.differentiated, inputs, grads, nested=False)
            found = [None if each is None else self.framework.to_numpy(each) for each in answer]
        except BrokenBackward:
            raise
        except Exception as error:
            raise BrokenBackward(f"backward raised {type(error).__name__}: {error}") from error
        for at, (gradient, like) in enumerate(zip(found, self.inputs.arrays)):
            if gradient is not None and gradient.shape != like.shape:
                hint = "; a sum over the broadcast axes is missing" if gradient.size > like.size else ""
                hint = "; it looks transposed" if gradient.shape == like.shape[::-1] else hint
                raise BrokenBackward(f"backward returned shape {gradient.shape} for shape {like.shape}{hint}", at)
        return join([np.zeros(like.shape) if g is None else g for g, like in zip(found, self.inputs.arrays)])

    def scales(self, x: Vector) -> list[Vector]:
        """How far each element may move: by its own size, by what is typical of its array, or by at least 1."""
        own = np.where(np.isfinite(x), abs(x), 0)
        sizes = [own[part][own[part] > 0] for part in self.inputs.parts]
        typical = self.inputs.per_array([float(np.median(size)) if size.size else 1.0 for size in sizes])
        return [np.isfinite(x) * np.maximum(own, least) for least in (0, typical, 1)]

    def derivative(self, rng: np.random.Generator) -> "Subject":
        """The backward pass, as a function of the inputs and the incoming gradients."""
        count, framework = len(self.inputs.arrays), self.framework

        def backward_of(f: Flat) -> Flat:
            return lambda both: list(framework.vjp(f, both[:count], both[count:], nested=True))

        grads = self.outputs.split(signed(rng, self.outputs.values.size))
        names = [*self.inputs.names, *[f"grad of {name}" for name in self.outputs.names]]
        functions = backward_of(self.differentiated), backward_of(self.measured)
        return Subject(framework, *functions, [*self.inputs.arrays, *grads], names)

    def widened(self) -> "Subject":
        """This subject with its inputs in float64."""
        arrays = [array.astype(np.float64) for array in self.inputs.arrays]
        return Subject(self.framework, self.differentiated, self.measured, arrays, self.inputs.names)
