"""Parametrizations: modules that compute a parameter or buffer of another from free ones, on each use.

>>> class Symmetric(nn.Module):
...     def forward(self, x):
...         return x + x.T
>>> layer = nn.utils.parametrize.register_parametrization(nn.Linear(2, 2), "weight", Symmetric())
>>> list(layer.state_dict()), mg.array_equal(layer.weight, layer.weight.T)
(['bias', 'parametrizations.weight.original'], Tensor(True))
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

from ...autograd.modes import no_grad
from ...tensors.tensor import Tensor
from ..containers import ModuleDict, ModuleList
from ..module import Module, Parameter
from .derived import Formula, derive

__all__ = ["register_parametrization", "remove_parametrizations", "is_parametrized", "ParametrizationList"]

M = TypeVar("M", bound=Module)


def _hold(module: Module, name: str, tensor: Tensor) -> None:
    if isinstance(tensor, Parameter):
        module.register_parameter(name, tensor)
    else:
        module.register_buffer(name, tensor)


def _like(model: Tensor, value: Tensor) -> Tensor:
    return Parameter(value, model.requires_grad) if isinstance(model, Parameter) else Tensor(value)


def _check_result(name: str, result: Any, like: Tensor) -> None:
    if not isinstance(result, Tensor) or (result.shape, result.dtype) != (like.shape, like.dtype):
        found = f"{result.dtype} of shape {result.shape}" if isinstance(result, Tensor) else type(result).__name__
        raise ValueError(f"{name} must give {like.dtype} of shape {like.shape}, not {found}")


class ParametrizationList(ModuleList):
    """The parametrizations of one tensor. It holds their input, as `original`, or `original0`, `original1`..."""

    @no_grad()
    def __init__(self, modules: Sequence[Module], original: Tensor, unsafe: bool = False) -> None:
        super().__init__(modules)
        free: Any = original
        for module in reversed(modules):
            with suppress(NotImplementedError):
                free = module.right_inverse(free) if hasattr(module, "right_inverse") else free
        parts = [free] if (is_tensor := isinstance(free, Tensor)) else list(free)
        if not unsafe:
            _check_result("without unsafe=True, a parametrization", self._applied(parts), original)
        self._names = ("original",) if is_tensor else tuple([f"original{at}" for at in range(len(parts))])
        if is_tensor and (free.shape, free.dtype) == (original.shape, original.dtype):
            original[...] = free  # the same object, so that ties and optimizers hold
            _hold(self, "original", original)
        else:
            for name, part in zip(self._names, parts):
                _hold(self, name, _like(original, part))

    def _originals(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._names]

    def _applied(self, parts: list[Tensor]) -> Tensor:
        for module in self:
            parts = [module(*parts)]
        return parts[0]

    def forward(self) -> Tensor:
        return self._applied(self._originals())

    @no_grad()
    def right_inverse(self, value: Any) -> None:
        """Set the originals so that they give `value`."""
        for module in reversed(list(self)):
            if not hasattr(module, "right_inverse"):
                raise RuntimeError(f"an assignment needs {type(module).__name__} to have a right_inverse method")
            value = module.right_inverse(value)
        pairs = list(zip(self._originals(), [value] if isinstance(value, Tensor) else value, strict=True))
        for original, part in pairs:
            _check_result("right_inverse", part, original)
        for original, part in pairs:
            original[...] = part


def _read(module: Any, name: str) -> Tensor:
    return module.parametrizations[name]()  # type: ignore[no-any-return]


def _write(module: Any, name: str, value: Any) -> None:
    module.parametrizations[name].right_inverse(value)


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    """Whether that tensor of the module, or any, has a parametrization."""
    lists = getattr(module, "parametrizations", None)
    return isinstance(lists, ModuleDict) and (tensor_name is None or tensor_name in lists)


def register_parametrization(module: M, tensor_name: str, parametrization: Module, *, unsafe: bool = False) -> M:
    """Make that attribute of `module` the result of `parametrization`, after any that it has.

    With a `right_inverse` method, the attribute keeps its value and can be assigned. If that gives several tensors,
    `forward` gets as many. Unless `unsafe`, the result must have the shape and type of the tensor.
    """
    parametrization.train(module.training)
    if is_parametrized(module, tensor_name):
        if not unsafe:
            before = getattr(module, tensor_name)
            _check_result("without unsafe=True, a parametrization", parametrization(before), before)
        vars(module)["parametrizations"][tensor_name].append(parametrization)
        return module
    original = vars(module).get(tensor_name)
    if not isinstance(original, Tensor) or not (isinstance(original, Parameter) or tensor_name in module._buffers):
        raise ValueError(f"this {type(module).__name__} has no parameter or buffer {tensor_name!r} to parametrize")
    chain = ParametrizationList([parametrization], original, unsafe)
    if not is_parametrized(module):
        module.add_module("parametrizations", ModuleDict())
    vars(module)["parametrizations"][tensor_name] = chain
    delattr(module, tensor_name)
    derive(module, tensor_name, Formula(_read, (), _write))
    return module


@no_grad()
def remove_parametrizations(module: M, tensor_name: str, leave_parametrized: bool = True) -> M:
    """Make that attribute a plain tensor again: its present value, or unless `leave_parametrized`, the original."""
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"this {type(module).__name__} has no parametrization of {tensor_name!r}")
    lists = vars(module)["parametrizations"]
    tensor, *others = lists[tensor_name]._originals()
    if others and not leave_parametrized:
        raise ValueError(f"{tensor_name!r} comes from several tensors, so it needs leave_parametrized=True")
    value = getattr(module, tensor_name) if leave_parametrized else tensor
    if others or (value.shape, value.dtype) != (tensor.shape, tensor.dtype):
        tensor = _like(tensor, value)
    else:
        tensor[...] = value
    del lists[tensor_name]
    if not len(lists):
        delattr(module, "parametrizations")
    derive(module, tensor_name, None)
    _hold(module, tensor_name, tensor)
    return module
