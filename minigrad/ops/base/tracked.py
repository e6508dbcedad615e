"""Tracking the live instances of an op, so that the backward pass searches the tape only while there are any."""

import weakref
from typing import Any, ClassVar

from ...core.op import Array


class Tracked:
    """A mixin for an op class whose own `in_use` holds the instances that were applied and are still alive."""

    in_use: ClassVar[dict[int, object]]

    def __call__(self, *inputs: Array) -> Any:
        in_use, key = self.in_use, id(self)
        in_use[key] = weakref.ref(self, lambda _: in_use.pop(key, None))
        return super().__call__(*inputs)  # type: ignore[misc]
