"""A check on values that `jit` and `vmap` can keep, since it is an op and no branch."""

from ...core.devices import any_fault
from ...core.op import Array, Effect
from .family import Predicate

_ERRORS = {error.__name__: error for error in (ValueError, RuntimeError)}


class Refuse(Predicate):
    """Raises if any element is `wrong`, with the first such of `values`, of equal shape, for the message's `{}`."""

    _effect = Effect.CHECK
    message: str
    error: str = "ValueError"

    def compute(self, wrong: Array, values: Array) -> Array:
        if any_fault(wrong):
            raise _ERRORS[self.error](self.message.replace("{}", str(values[wrong][0])))
        return wrong
