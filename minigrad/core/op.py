"""`Op`: the one definition of an operator, which the tape, the tracer and the compiler all consume.

Users subclass `Op`. A built-in op is a `Primitive`, which adds shape inference and a batching rule, or a `Fused`, which
adds a decomposition. Called on arrays, an op runs; given an `Operand`, such as a tensor, it dispatches to that.
"""

import contextvars
import inspect
import math
import sys
from collections.abc import Callable, Mapping
from enum import Enum, IntEnum
from functools import lru_cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeAlias, dataclass_transform, get_origin

import numpy as np

from .devices import DEVICE_ARRAYS, on_device, together
from .dtypes import DType, bool_, inexact
from .errors import out_of_memory
from .quantized import no_arithmetic
from .safeguards import owned, protected_call
from .sizes import DYNAMIC_GRAPHS, graph_for, resolved
from .stash import Stash, contents
from .verification import require

# What ops compute on: an array, a NumPy scalar, or an `Operand`. No static type covers them all.
Array: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]


class Spec(NamedTuple):
    """The shape and dtype of an array, without its data. A data-dependent size is `None`."""

    shape: tuple[Any, ...]
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Effect(IntEnum):
    """An op's side effect. The higher it is, the fewer passes may drop, merge or move the op."""

    NONE = 0
    MAY_FAIL = 1  # it raises on some values, as an index does
    CHECK = 2  # it is an assertion
    EXTERNAL = 3  # it reads or changes the world outside, as any custom op may


class OnComplex(Enum):
    """What the tape does with a built-in backward rule that reads complex values. See `autograd/complex_rules.py`."""

    REFUSED = 0
    HOLOMORPHIC = 1  # the rule for real numbers serves, and the tape gives it the conjugates
    OWN_RULE = 2  # the rule is right as it stands


class Operand:
    """An input that ops dispatch to: a tensor records them on the tape, and a graph value adds a node."""

    __slots__ = ()
    _is_dual: ClassVar[bool] = False  # whether it is a `primal` with tangents, as under `jvp`

    if TYPE_CHECKING:

        @property
        def shape(self) -> Shape: ...
        @property
        def dtype(self) -> DType: ...

    @property
    def _has_history(self) -> bool:
        """Whether a gradient can flow through this operand, under `vmap` too."""
        return False

    def _apply(self, op: "Op", inputs: tuple[Array, ...]) -> Any:
        """The result of `op(*inputs)`. This operand is among the `inputs`."""
        raise NotImplementedError


class Symbol(Operand):
    """A value of a graph. A tensor that holds one in place of an array is symbolic."""

    __slots__ = ()
    name: str

    def _export(self, how: str) -> Array:
        """The value's array, if that is known before the graph runs. `how` names what asks, for the error."""
        raise NotImplementedError

    def _rename(self, name: str) -> None:
        raise NotImplementedError


def _annotations(cls: type) -> dict[str, Any]:
    if sys.version_info >= (3, 14):  # they are lazy, and may name what only a type checker imports
        from annotationlib import Format, get_annotations

        return get_annotations(cls, format=Format.FORWARDREF)
    return inspect.get_annotations(cls)


def _is_class_variable(hint: Any) -> bool:
    source = getattr(hint, "__forward_arg__", hint)
    return "ClassVar" in source if type(source) is str else ClassVar in (hint, get_origin(hint))


# The ops that graph files can hold, by their names there. Each class registers itself as it is defined.
BUILT_IN_OPS: dict[str, type["Op"]] = {}


@dataclass_transform(eq_default=False)
class Op:
    """An operator: settings as annotated fields, `forward` on NumPy arrays, and its `backward`.

    Methods that are seen to compute with array functions alone are compiled, batched and exported. Others may use any
    library: `jit` calls them back, and `vmap` loops over them. `inline = True` or `False` forces the choice.
    An optional `batch(self, inputs, mapped)` takes the place of that loop.

    >>> class Scale(mg.Op):
    ...     factor: float = 2.0
    ...
    ...     def forward(self, x):
    ...         return self.factor * x
    ...
    ...     def backward(self, grad, out, x):
    ...         return self.factor * grad
    >>> x = mg.tensor([1.0, 2.0], requires_grad=True)
    >>> mg.gradients(Scale(factor=3.0)(x).sum(), x)
    (Tensor([3., 3.]),)
    """

    inline: ClassVar[bool | None] = None

    # The underscores keep these names clear of a user's settings. The rest of the package reads them freely.
    _name: ClassVar[str]
    _file_name: ClassVar[str | None] = None  # its key in `BUILT_IN_OPS`
    _fields: ClassVar[tuple[str, ...]] = ()  # the names of the settings
    _key_of: ClassVar[Any]  # gives an op's class and settings, which tell it from other built-in ops, in one call of C
    # What `backward` reads, so that the tape saves no more. Otherwise it gets `Spec`s, or `None` for `out`.
    # Integer and boolean inputs are always saved. A `Primitive` reads no output unless it says so.
    _reads_inputs: ClassVar[bool] = True
    _reads_output: ClassVar[bool] = True
    _differentiable: ClassVar[bool] = True
    _on_complex: ClassVar[OnComplex] = OnComplex.REFUSED
    # Whether it is elementwise with a derivative that can be inf or NaN, which the tape masks for unused elements.
    _singular: ClassVar[bool] = False
    _is_view: ClassVar[bool] = False  # in NumPy, a write to the result would reach the first input
    _is_broadcast: ClassVar[bool] = False  # it only repeats its input, so a huge gradient can be summed part by part
    _takes_wide_gradient: ClassVar[bool] = False  # `backward` accepts a float32 sum of 16-bit gradients
    _is_told_what_is_needed: ClassVar[bool] = False  # `backward` gets `needed`, a flag for each input
    _is_custom: ClassVar[bool] = True  # as opposed to a `Primitive`
    _stash: ClassVar[Stash | None] = None  # what a user's `forward` has stored on this instance

    if TYPE_CHECKING:  # any signature may override these
        forward: ClassVar[Callable[..., Any]]
        backward: ClassVar[Callable[..., Any]]
    else:

        def forward(self, *inputs):
            """The op's result, an array or a tuple of arrays."""
            raise NotImplementedError(f"{self._name} defines no forward method")

        def backward(self, grad, out, *inputs):
            """The VJP: each input's gradient, or `None`, given the gradient of the result `out`."""
            raise NotImplementedError(f"{self._name} defines no backward method, so it has no gradient")

    def __init_subclass__(cls, *, file_name: str | None = None) -> None:
        # Not `dataclasses`: generating code for every op would double the time of `import minigrad`.
        own = [name for name, hint in _annotations(cls).items() if not _is_class_variable(hint)]
        cls._fields = tuple(dict.fromkeys([*cls._fields, *own]))
        cls._name, cls._key_of = cls.__name__, vars(cls).get("_key_of") or attrgetter("__class__", *cls._fields)
        cls._file_name = file_name if cls.__module__.startswith("minigrad.") else None
        if cls._file_name and BUILT_IN_OPS.setdefault(cls._file_name, cls) is not cls:
            raise TypeError(f"two built-in ops are named {file_name}")

    def __init__(self, *values: Any, **settings: Any) -> None:
        fields = self._fields
        if len(values) != len(fields) or settings:
            if len(values) > len(fields) or not settings.keys() <= set(fields[len(values) :]):
                raise TypeError(f"{self._name} has the settings {fields}, but got {values} and {settings}")
            if missing := [f for f in fields[len(values) :] if f not in settings and not hasattr(self, f)]:
                raise TypeError(f"{self._name} needs a value for {', '.join(missing)}")
        self.__dict__.update(zip(fields, values), **settings)

    @property
    def _effect(self) -> Effect:
        return Effect.EXTERNAL

    def _backward_of_broadcast(self, grad: Array, *arguments: Array) -> Any:
        """`backward` for a `grad` that is a large broadcast, which an op may avoid materializing."""
        return self.backward(grad, *arguments)

    @property
    def _settings(self) -> tuple[Any, ...]:
        return tuple([getattr(self, field, None) for field in self._fields])

    def __repr__(self) -> str:
        settings = ", ".join(f"{field}={value!r}" for field, value in zip(self._fields, self._settings))
        return f"{self._name}({settings})"

    def __call__(self, *inputs: Array) -> Any:
        for x in inputs:
            if isinstance(x, Operand):
                return x._apply(self, inputs)
        if DEVICE_ARRAYS and any(map(on_device, inputs)):
            return self._run_on_device(*together(inputs))
        return self._run(*inputs)

    def _run_on_device(self, *inputs: Array) -> Any:
        return self._run(*inputs)

    def _run(self, *inputs: Array) -> Any:
        """Call `forward` on real arrays. A user's code can neither change them nor keep hold of the result."""
        for x in inputs:
            if hasattr(type(x), "_apply"):  # a `Mimic`, as another op's method is being traced
                return x._apply(self, inputs)
        before = contents(self)
        out = protected_call(self, "forward", *inputs)
        out = tuple([owned(self, part) for part in out]) if isinstance(out, tuple) else owned(self, out)
        stash = Stash(self._stash, before, contents(self), out, inputs)
        if stash.written or self._stash:
            vars(self)["_stash"] = stash
        return out


# NumPy keeps its error state in a context variable. Running in a copy of this context silences
# warnings about inf and NaN, which native code cannot give, ten times faster than `np.errstate`.
QUIET = contextvars.Context()
QUIET.run(np.seterr, all="ignore")


def _snake_case(name: str) -> str:
    return "".join(["_" + b if a.islower() and b.isupper() else b for a, b in zip(" " + name, name)]).lower()


class Primitive(Op):
    """A built-in op, with shape inference and a `backward` that runs on arrays and on tensors alike.

    In the tuple that `backward` returns, a gradient may be a function without arguments, called only if
    that gradient is needed, and those of trailing integer inputs may be left out.
    """

    _is_custom = False
    _reads_output = False  # `backward` gets `None` for `out`
    # The batching rule: `batch(inputs, mapped)` is the result with a leading batch axis, which the inputs that
    # are `mapped` have too. Without this rule, `vmap` loops.
    batch: ClassVar[Any] = None
    # The forward-mode rule: `jvp(tangents, out, *inputs)`, with `None` for an input that has no tangent. Without it,
    # forward mode goes through the decomposition, or transposes `backward`. A seldom used tangent may be a lambda.
    jvp: ClassVar[Any] = None

    # For the verifier, what the op's function guarantees and `infer` takes for granted.
    # `_operand_types(*given)` lists the types that the operands must have. Without it, all have one type.
    _operand_types: ClassVar[Any] = None
    _takes: ClassVar[str] = "anything"  # as its first operand; or only "numbers", or only "floats"

    # For an op that may fail on indices or labels, which operands those are. `_check_values` needs no others' elements.
    _checked: ClassVar[slice | None] = None

    if TYPE_CHECKING:
        # Shape inference: the `Spec` of the result (or a tuple of them) from those of the inputs, or a clear error.
        infer: ClassVar[Callable[..., Any]]
        _check_sizes: ClassVar[Callable[..., None]]
    else:

        def _check_sizes(self, *inputs):
            """Raise unless the sizes of the operands fit each other and the settings."""

    def _check_values(self, *inputs: Array) -> None:
        """Raise if `forward` would, for the values of the `_checked` operands."""
        self._run(*inputs)

    def _check_form(self, *inputs: Spec) -> None:
        """Raise a `TypeError` unless the ranks of the operands fit the settings."""
        ndim, axes = inputs[0].ndim if inputs else 0, getattr(self, "axes", ())
        if hasattr(self, "axis"):
            require(0 <= self.axis < ndim, "an axis that its operands have", TypeError)
        require(list(axes) == [axis for axis in range(ndim) if axis in axes], "axes that exist, in order", TypeError)
        if self._takes != "anything":
            dtype = inputs[0].dtype
            require(inexact(dtype) == dtype if self._takes == "floats" else dtype != bool_, self._takes, TypeError)

    def __init_subclass__(cls, *, file_name: str | None = None, family: bool = False, internal: bool = False) -> None:
        """Register the op for graph files, as `file_name` or by default in snake case.

        A `family`, which is a base class of ops, is left out, and so is an `internal` op, which no file may hold.
        """
        name = file_name or _snake_case(cls.__name__)
        super().__init_subclass__(file_name=None if family or internal else name)
        cls._name = name

    def _run(self, *inputs: Array) -> Any:
        if DYNAMIC_GRAPHS and (graph := graph_for(tuple(vars(self).values()))):  # a setting has a dynamic size
            return graph.apply(self, inputs)
        try:
            out = self.forward(*inputs) if self._is_view else QUIET.copy().run(self.forward, *inputs)
        except (ValueError, IndexError, TypeError, MemoryError):
            self._explain_failure(inputs)
            raise
        return np.asarray(out) if isinstance(out, np.generic) else out

    def _run_on_device(self, *inputs: Array) -> Any:
        out = self._run(*inputs)
        if not any(x.dtype.kind == "V" for x in inputs):
            return out
        # Where CuPy has no kernel for bfloat16, as for `where`, it answers in float32.
        specs = self.infer(*inputs)
        if type(out) is tuple:
            return tuple([part.astype(spec.dtype, copy=False) for part, spec in zip(out, specs)])
        return out.astype(specs.dtype, copy=False)

    @property
    def _effect(self) -> Effect:
        return Effect.NONE

    @classmethod
    @lru_cache(1024)
    def _shared(cls, *settings: Any) -> Self:
        """One instance for equal settings, which hold no dynamic size. Making one takes as long as a small op."""
        return cls(*settings)

    def _with(self, **changes: Any) -> Self:
        return type(self)(**{field: getattr(self, field) for field in self._fields} | changes)

    def _at(self, sizes: Mapping[str, int]) -> Self:
        """The op with numbers for the dynamic sizes in its settings."""
        return type(self)(*resolved(self._settings, sizes))

    def _explain_failure(self, inputs: tuple[Array, ...]) -> None:
        """Raise a clearer error than NumPy's, if there is one. Inferring shapes only now keeps success cheap."""
        try:
            result = self.infer(*inputs)
        except (ValueError, IndexError, TypeError) as error:
            raise error from None
        shape, dtype = result[0] if type(result) is tuple else result
        is_beyond_numpy = all(type(size) is int for size in shape) and math.prod(shape) * dtype.itemsize > sys.maxsize
        if is_beyond_numpy or (isinstance(sys.exception(), MemoryError) and None not in shape):
            raise out_of_memory(self._name, shape, dtype, *[x.shape for x in inputs]) from sys.exception()
        for x in inputs:
            if x.dtype.names and isinstance(sys.exception(), TypeError):
                raise no_arithmetic(x.dtype) from None


class Fused(Primitive, family=True):
    """An op that exists for eager speed. `decompose` computes the same from simpler ops, for the compiler."""

    _looks_at_values: ClassVar[bool] = False  # `forward` branches on its data, which would synchronize a GPU
    _is_decomposition_verified: ClassVar[bool] = True  # not if staging it makes arrays as large as the result

    if TYPE_CHECKING:
        decompose: ClassVar[Callable[..., Any]]

    def _run_on_device(self, *inputs: Array) -> Any:
        return self.decompose(*inputs) if self._looks_at_values else super()._run_on_device(*inputs)
