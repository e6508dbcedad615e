"""Fourier transforms."""

from functools import partial

import numpy as np

import minigrad as mg

from .makers import CUBE, Case, Data, N, X, op

ODD = Data((2, 5))


def transform(name, x, **options):
    """A case with real results in the type of its input, which every column can weigh: both parts, stacked."""
    case = op(f"fft.{name}", x, **options)

    def of_parts(function, xp=mg):
        def both(x):
            parts = xp.stack([(y := function(x)).real, y.imag])
            return parts.astype(x.dtype) if x.dtype.itemsize == 2 else parts

        return both

    spellings = tuple(map(of_parts, case.spellings))
    return Case(case.name, of_parts(case.function), of_parts(case.reference, np), case.inputs, spellings=spellings)


def shift(name, **options):
    """NumPy's fails on a scalar."""
    return op(
        f"fft.{name}", CUBE, ref=lambda x, axes=None: getattr(np.fft, name)(x, axes) if x.ndim or axes else x, **options
    )


def frequencies(name):
    return Case(f"fft.{name}", *[partial(getattr(xp.fft, name), 5) for xp in (mg, np)], [Data((), 0.5)])


CASES = [
    *[transform(name, X) for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")],
    transform("fft", ODD, n=7, axis=0, norm="ortho"),
    transform("rfft", ODD, norm="forward"),
    transform("irfft", ODD, n=5),
    *[transform(name, Data((2, N, 3))) for name in ("fft2", "ifft2", "rfft2", "irfft2")],
    *[transform(name, CUBE, s=(3, 2), axes=(2, 0)) for name in ("fftn", "ifftn", "rfftn", "irfftn")],
    *[shift(name, **axes) for name in ("fftshift", "ifftshift") for axes in ({}, {"axes": 1})],
    *map(frequencies, ["fftfreq", "rfftfreq"]),
]
