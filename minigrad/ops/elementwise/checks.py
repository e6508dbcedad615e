"""A run-time assertion on values. As an op rather than a Python branch, it survives `jit` and `vmap`."""

from numpy.linalg import LinAlgError

from ...core import dtypes
from ...core.devices import any_fault
from ...core.dtypes import DType
from ...core.op import Array, Effect, Spec
from ...core.verification import require
from .family import Predicate

_ERRORS = {error.__name__: error for error in (ValueError, RuntimeError, LinAlgError)}


class Refuse(Predicate):
    """Raises if any element is `wrong`, with the first such of `values`, of equal shape, for the message's `{}`."""

    _effect, _checked = Effect.CHECK, slice(None)
    message: str
    error: str = "ValueError"

    def compute(self, wrong: Array, values: Array) -> Array:
        if any_fault(wrong):
            raise _ERRORS[self.error](self.message.replace("{}", str(values[wrong][0])))
        return wrong

    def _operand_types(self, *given: DType) -> list[DType]:
        return [dtypes.bool_, given[-1]]

    def _check_form(self, *inputs: Spec) -> None:
        require(self.error in _ERRORS, "a known error", TypeError)

    def _check_sizes(self, wrong: Spec, values: Spec) -> None:
        require(wrong.shape == values.shape, "operands of one shape")
