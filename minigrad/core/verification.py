"""What ops use to state their requirements to the verifier."""

import math
from collections.abc import Sequence

MAX_AXES, MAX_ELEMENTS = 64, 2**48


def require(holds: object, needed: str, error: type[Exception] = ValueError) -> None:
    if not holds:
        raise error(f"it needs {needed}")


def check_shape(shape: Sequence[int]) -> None:
    is_shape = len(shape) <= MAX_AXES and all(type(size) is int and size >= 0 for size in shape)
    if not is_shape or math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise ValueError(f"{shape!r:.80} is not a shape of at most {MAX_AXES} axes and 2**48 elements")
