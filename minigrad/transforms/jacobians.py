"""Whole matrices of derivatives, by rows in reverse mode or by columns in forward mode."""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any, Literal

from ..autograd.custom_rules import NoSecondDerivative
from ..autograd.modes import holding
from ..autograd.trace import TRACE
from ..core import pytree
from ..core.sizes import likely
from ..ops.arrays.shape import moveaxis
from ..tensors.creation import arange, asarray
from ..tensors.tensor import Tensor, independent
from .derivatives import Argnums, Pullback, can_vary, partially_applied
from .forward import pushed_forward
from .vmap import Batching, vmap

Mode = Literal["auto", "forward", "reverse"]
Blocks = list[list[Tensor | None]]  # for each leaf of the result, for each leaf of the arguments


def jacobian(
    f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False, *, mode: Mode = "auto"
) -> Callable[..., Any]:
    """The function that gives every derivative of `f`, with the shape of the result followed by the argument's.

    It calls `f` once. Then it takes one pass, batched over the elements of the result in "reverse" `mode`, or of the
    arguments in "forward" mode; "auto" takes the fewer. The other options are those of `grad`.

    >>> mg.jacobian(mg.cumsum)(mg.zeros(2))
    Tensor([[1., 0.],
            [1., 1.]])
    """
    if mode not in ("auto", "forward", "reverse"):
        raise ValueError(f"jacobian: mode must be 'auto', 'forward' or 'reverse', not {mode!r}")

    @functools.wraps(f, updated=())
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        function, primals = partially_applied("jacobian", f, argnums, args, kwargs)
        leaves, structure = pytree.flatten(primals)
        inputs = [asarray(x) if can_vary(x) else None for x in leaves]
        if mode == "forward":
            out, aux, blocks = _forward(function, primals, inputs, has_aux)
        else:
            pullback = Pullback("jacobian", function, primals, has_aux)
            out, aux, blocks = (
                pullback.out,
                pullback.aux,
                _from_tape(pullback, primals, inputs, may_turn=mode == "auto"),
            )
        outs, out_structure = pytree.flatten(out)
        picked = slice(None) if isinstance(argnums, Iterable) else 0
        rows = [pytree.unflatten(structure, row)[picked] if can_vary(y) else None for y, row in zip(outs, blocks)]
        result = pytree.unflatten(out_structure, rows)
        return (result, aux) if has_aux else result

    return evaluate


def _size(leaves: Iterable[Any]) -> Any:
    return sum([x.size for x in leaves if can_vary(x)])


def _from_tape(pullback: Pullback, primals: Any, inputs: list[Tensor | None], *, may_turn: bool) -> Blocks:
    """Only the call tells the size of the result, so a tall Jacobian is pushed forward through its tape."""
    outs = pullback.out_leaves
    _refuse_complex_in_complex(outs, inputs)
    if may_turn and likely(_size(outs) > 2 * _size(inputs)):
        with suppress(NoSecondDerivative):  # of a custom op, for which rows will do
            tangents = pytree.unflatten(pytree.flatten(primals)[1], _units(inputs))
            return _columns(pytree.flatten(vmap(pullback.transposed(pullback.uneven_point()))(tangents))[0], inputs)
    return [_rows(pullback, position, y) if can_vary(y) else [] for position, y in enumerate(outs)]


def _forward(function: Any, primals: Any, inputs: list[Tensor | None], has_aux: bool) -> tuple[Any, Any, Blocks]:
    """The function runs outside the `vmap` of its tangents, so that it draws and writes as it does in one call."""
    units = _units(inputs)
    level = Batching(next(each for each in units if each is not None).shape[0]) if _size(inputs) else Batching(0)
    with holding(TRACE, level):
        tangents = pytree.unflatten(pytree.flatten(primals)[1], [x if x is None else level.wrap(x) for x in units])
    out, pushed, aux = pushed_forward("jacobian", function, primals, tangents, has_aux, level)
    _refuse_complex_in_complex(pytree.flatten(out)[0], inputs)
    return out, aux, _columns([x if x is None else level.unwrap(x) for x in pytree.flatten(pushed)[0]], inputs)


def _widths(inputs: Sequence[Tensor | None]) -> list[Any]:
    """The real numbers in each input."""
    return [0 if x is None else x.size * (1 + (x.dtype.kind == "c")) for x in inputs]


def _units(inputs: Sequence[Tensor | None]) -> list[Tensor | None]:
    """A batch of tangents, with a unit vector for each of those numbers."""
    widths, units = _widths(inputs), list[Tensor | None]()
    for x, end, width in zip(inputs, accumulate(widths), widths):
        if x is not None:
            place = arange(sum(widths), device=x.device)[:, None] - (end - width) - arange(x.size, device=x.device)
            unit = asarray(place == 0, x.dtype)
            x = (unit + 1j * (place == x.size) if x.dtype.kind == "c" else unit).reshape(sum(widths), *x.shape)
        units.append(x)
    return units


def _columns(pushed: Sequence[Tensor | None], inputs: Sequence[Tensor | None]) -> Blocks:
    def block(columns: Tensor, x: Tensor, end: Any, width: Any) -> Tensor:
        part = columns[end - width : end]
        part = part[: x.size] + 1j * part[x.size :] if x.dtype.kind == "c" else part
        dtype = None if columns.dtype.kind == "c" else x.dtype  # as a gradient has
        return independent(asarray(moveaxis(part, 0, -1).reshape(columns.shape[1:] + x.shape), dtype))

    places = list(zip(inputs, accumulate(widths := _widths(inputs)), widths))
    return [[] if y is None else [x if x is None else block(y, x, *place) for x, *place in places] for y in pushed]


def _rows(pullback: Pullback, position: int, y: Tensor) -> list[Tensor | None]:
    rows = vmap(lambda unit: pytree.flatten(pullback.of_one(position, unit))[0])
    units = asarray(arange(y.size, device=y.device)[:, None] == arange(y.size, device=y.device), y.dtype)
    found = rows(units := units.reshape(y.size, *y.shape))
    if y.dtype.kind == "c":  # the gradients of its two parts
        found = [a if a is None else a + 1j * b for a, b in zip(found, rows(units * 1j))]
    return [x if x is None else independent(x.reshape(y.shape + x.shape[1:])) for x in found]


def _refuse_complex_in_complex(outs: Sequence[Any], inputs: Sequence[Any]) -> None:
    if all(any(x is not None and x.dtype.kind == "c" for x in each) for each in (outs, inputs)):
        raise TypeError(
            "jacobian: a complex result has two derivatives in a complex argument; take those of its .real and .imag. "
            "For a holomorphic function, the first is the conjugate of the complex derivative"
        )


def hessian(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The function that gives every second derivative of `f`: the `jacobian` of its `jacobian`."""
    return jacobian(jacobian(f, argnums, has_aux), argnums, has_aux)
