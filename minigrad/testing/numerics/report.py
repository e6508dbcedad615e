"""What a gradient check found."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `gradcheck`. Only a pass is truthy, and printing it gives the finding in words."""

    verdict: Literal["pass", "fail", "inconclusive"]
    message: str
    resolution: float = math.inf  # the smallest relative error in an input's gradient that would have been seen
    input: str | None = None
    index: tuple[int, ...] | None = None
    analytic: float | None = None
    numeric: float | None = None
    op: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "resolution", float(self.resolution))  # not NumPy's

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def __repr__(self) -> str:
        return f"{self.verdict}: {self.message}"


class BrokenBackward(Exception):
    """Raised when the backward pass gives nothing to compare. `position` is that of the input at fault, if any."""

    def __init__(self, message: str, position: int | None = None) -> None:
        super().__init__(message)
        self.position = position
