"""Ops that the backward pass has to search for. Programs that use none should not pay for that."""

import weakref
from typing import Any, ClassVar

from ...core.op import Array


class Tracked:
    """A mixin for such a kind of op, whose own `in_use` has the instances that were applied and are alive."""

    in_use: ClassVar[dict[int, object]]

    def __call__(self, *inputs: Array) -> Any:
        in_use, key = self.in_use, id(self)
        in_use[key] = weakref.ref(self, lambda _: in_use.pop(key, None))
        return super().__call__(*inputs)  # type: ignore[misc]
