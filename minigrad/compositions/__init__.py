"""NumPy's rarer functions on tensors, as compositions of the common ones. They have no names in `mg`.

Importing this package fills `COMPOSITIONS`. That waits for the first function that the main table lacks.
"""

from ..ops.arrays import fourier as fourier
from . import bits, calculus, elementwise, histograms, indexing, matrices, nans, polynomials, sets, shapes, ufuncs

__all__ = ["bits", "calculus", "elementwise", "histograms", "indexing", "matrices", "nans", "polynomials", "sets"]
__all__ += ["shapes", "ufuncs"]
