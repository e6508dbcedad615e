"""The kernel of a short FFT: Stockham's mixed-radix algorithm, with one transform in each SIMD lane."""

import math
from typing import Any, NamedTuple

import numpy as np

from ...core.dtypes import DType
from ...passes.fourier import radices, roots
from ..schedule.plan import Algorithm
from ..schedule.views import View, inner_stride
from .body import Frame
from .ir import Function, Module, Pointer, Reg, minimum
from .machine import Target
from .panels import Matrix, Panel
from .thread_pool import SCRATCH_BYTES


def fft_cost(step: Algorithm) -> float:
    """The estimated time, in cycles."""
    x = step.inputs[0]
    return x.size * (8 + math.log2(x.shape[1])) * x.dtype.itemsize / 16


def emit_fft(step: Algorithm, frame: Frame, wanted: int, target: Target) -> int:
    """Emit one task's share of the transforms, and give the number of tasks."""
    code, (*parts, table), dtype = frame.code, step.inputs, step.results[0].dtype
    outer, n, across = parts[0].shape
    lanes = min(target.vector_bytes // dtype.itemsize, 1 << (across - 1).bit_length())
    groups, plane = math.ceil(across / lanes), (n + 3) * lanes  # the gaps keep the planes from conflicting in the cache
    share = math.ceil(outer * groups / wanted)
    assert 4 * plane * dtype.itemsize <= SCRATCH_BYTES
    starts = {x: frame.address(x) for x in dict.fromkeys((*step.inputs, *step.results)) if not x.is_immediate}
    panels = [Panel(frame.scratch.to(dtype) + number * plane, lanes, lanes) for number in range(4)]
    with code.loop(frame.task * share, minimum(frame.task * share + share, outer * groups)) as number:
        first, stride = number % groups * lanes, 1

        def matrix(x: View) -> Matrix:
            between, down, side = map(inner_stride, x.axes)
            return Matrix(starts[x] + number // groups * between, down, side).at(0, first)

        for x, panel in zip(parts, panels):
            if x.is_immediate:
                with code.loop(0, n) as row:
                    panel[row] = [code.constant(dtype, x.buffer.content.reshape(()), lanes)]
            else:
                panel.pack(matrix(x), n, minimum(across - first, lanes))
        for radix in radices(n) or [1]:
            stage = code.module.once(_stage, dtype, lanes, radix, stride * radix == n)
            code.call(stage, panels[0].start, panels[2].start, starts[table], plane, n // stride // radix, stride)
            panels, stride = [*panels[2:], *panels[:2]], stride * radix
        for y, panel in zip(step.results, panels):
            # The first term is the sum of all. Where infinities become NaN depends on the algorithm: NumPy decides.
            with code.when((~(panel[0][0].intrinsic("fabs") < math.inf)).any()):
                code.ret(1)
            panel.unpack(matrix(y), n, minimum(across - first, lanes))
    return math.ceil(outer * groups / share)


class _Complex(NamedTuple):
    real: Any
    imag: Any

    def plus(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real + other.real, self.imag + other.imag)

    def minus(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real - other.real, self.imag - other.imag)

    def scaled(self, factor: Any, addend: "_Complex | None" = None) -> "_Complex":
        return _Complex(*[x.fma(factor, addend[at]) if addend else x * factor for at, x in enumerate(self)])

    def times(self, real: Any, imag: Any) -> "_Complex":
        if isinstance(real, float) and (real, imag) in [(1, 0), (0, -1)]:
            return self if real else _Complex(self.imag, -self.real)
        return _Complex(self.real.fma(real, -(self.imag * imag)), self.real.fma(imag, self.imag * real))


def _butterfly(x: list[_Complex]) -> list[_Complex]:
    """The transform of a few numbers in registers."""
    n, half = len(x), len(x) // 2
    w = roots(np.arange(n), n).tolist()
    if n % 2 == 0:
        even, odd = _butterfly(x[::2]), [z.times(root.real, root.imag) for z, root in zip(_butterfly(x[1::2]), w)]
        return [*map(_Complex.plus, even, odd), *map(_Complex.minus, even, odd)]
    # Terms `k` and `n - k` share the cosines of the sums, and the sines of the differences.
    sums, differences = ([join(x[j], x[-j]) for j in range(1, half + 1)] for join in (_Complex.plus, _Complex.minus))
    results = [x[0]] * n
    for k in range(1, half + 1):
        results[0], cosines, sines = results[0].plus(sums[k - 1]), x[0], None
        for j in range(1, half + 1):
            cosines = sums[j - 1].scaled(w[j * k % n].real, cosines)
            sines = differences[j - 1].scaled(-w[j * k % n].imag, sines)
        assert sines
        results[k], results[-k] = cosines.plus(turned := sines.times(0.0, -1.0)), cosines.minus(turned)
    return results


def _stage(module: Module, dtype: DType, lanes: int, radix: int, is_last: bool) -> str:
    """A function that splits `stride` interleaved transforms into `radix` times as many, each of length `rest`.

    Its table has the roots of unity, and then the scale. The imaginary parts follow a `plane` after the real ones.
    """
    code = Function(module, Pointer, Pointer, Pointer, Reg, Reg, Reg)
    source, target, table = [pointer.to(dtype) for pointer in code.parameters[:3]]
    plane, rest, stride = code.parameters[3:]
    with code.loop(0, 1 if is_last else rest) as p:
        if is_last:
            scale = (table + stride * (2 * radix)).load().splat(lanes)
        else:
            twiddles = [[(table + (p * stride * (2 * k) + at)).load() for at in (0, 1)] for k in range(radix)]
        with code.loop(0, stride) as q:
            places = [source + (q + stride * (p + rest * j)) * lanes for j in range(radix)]
            terms = _butterfly([_Complex(place.load(lanes), (place + plane).load(lanes)) for place in places])
            for k, z in enumerate(terms):
                z = z.scaled(scale) if is_last else z.times(*twiddles[k]) if k else z
                place = target + (q + stride * (p * radix + k)) * lanes
                place.store(z.real)
                (place + plane).store(z.imag)
    return code.finish("stage")
