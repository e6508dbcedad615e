"""For type checkers only: the types of functions and methods that take PyTorch's form of a call beside NumPy's."""

from typing import Any, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, overload

from ..ops.arrays.sorting import Selection

P = ParamSpec("P")
T = TypeVar("T")
Ours = TypeVar("Ours", covariant=True)
Theirs = TypeVar("Theirs", covariant=True)


class Keywords(TypedDict, total=False):
    """Those that may come with PyTorch's form of a call, other than `dim` and `keepdim`."""

    alpha: Any
    as_tuple: bool
    descending: bool
    device: str | None
    diagonal: int
    dim0: int
    dim1: int
    dim2: int
    dims: Any
    dtype: Any
    end: Any
    fill_value: Any
    k: Any
    largest: bool
    requires_grad: bool
    shifts: Any
    size: Any
    sorted: bool
    stable: bool
    start: Any
    step: Any
    steps: int
    unbiased: bool


class Spelled(Protocol[P, Ours, Theirs]):
    __name__: str

    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Ours: ...
    @overload
    def __call__(self, *args: Any, dim: Any, **kwargs: Any) -> Theirs: ...
    @overload
    def __call__(self, *args: Any, keepdim: bool, **kwargs: Any) -> Theirs: ...
    @overload
    def __call__(self, *args: Any, **kwargs: Unpack[Keywords]) -> Ours: ...


class Along(Protocol[P]):
    def __get__(self, x: T, owner: Any, /) -> Spelled[P, T, T]: ...


class Extreme(Protocol[P]):
    def __get__(self, x: T, owner: Any, /) -> Spelled[P, T, Selection[T]]: ...


class Selecting(Protocol[P]):
    def __get__(self, x: T, owner: Any, /) -> Spelled[P, Selection[T], Selection[T]]: ...
