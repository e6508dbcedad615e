"""What a gradient check found."""

import math
from dataclasses import dataclass, field, replace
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
    checked: tuple[str, ...] = ()  # the names of the inputs and parameters
    skipped: dict[str, str] = field(default_factory=dict, hash=False)  # what was not checked, and why

    def __post_init__(self) -> None:
        object.__setattr__(self, "resolution", float(self.resolution))  # not NumPy's

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def __repr__(self) -> str:
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.skipped.items():
            by_reason.setdefault(reason, []).append(name)
        checked = [f"checked: {', '.join(self.checked)}"] if self.checked else []
        skipped = [f"skipped {', '.join(names)}: {reason}" for reason, names in by_reason.items()]
        return "\n".join([f"{self.verdict}: {self.message}", *checked, *skipped])

    def _skipping(self, skipped: dict[str, str]) -> "Report":
        return replace(self, skipped=self.skipped | skipped)

    def _adding(self, sentence: str) -> "Report":
        return replace(self, message=f"{self.message}\n{sentence}")
