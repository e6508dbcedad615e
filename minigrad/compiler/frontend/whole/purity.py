"""The functions and classes that a closed function may use without their code being watched. All else is denied."""

import abc
import builtins
import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import operator
import types
from enum import Enum
from typing import Any

import numpy as np

from .... import compositions, nn  # noqa: F401  (the first fills its table)
from ....autograd.modes import Mode
from ....core.op import Op
from ....distributions import Distribution, Transform
from ....distributions.constraints import Constraint
from ....ops.base.numpy_api import COMPOSITIONS, IMPLEMENTATIONS
from ....optim.grad_scaler import GradScaler
from ....optim.optimizer import Optimizer
from ....random import Generator
from ....tensors.tensor import Tensor

_BUILTINS = """
    abs all any bool callable complex dict divmod enumerate filter float frozenset getattr hasattr int isinstance
    issubclass iter len list map max min next object pow range repr reversed round set slice sorted str sum super tuple
    type zip Ellipsis NotImplemented
"""
_NUMPY = """
    arange array asarray diag_indices dtype empty eye finfo full identity iinfo isscalar linspace ndarray ndindex ones
    tril_indices triu_indices zeros
"""
_PURE = {
    id(each): each
    for each in (
        *[getattr(builtins, name) for name in _BUILTINS.split()],
        *[getattr(np, name) for name in _NUMPY.split()],
        *[item for module in (math, itertools, operator) for name, item in vars(module).items() if name[0] != "_"],
        *(functools.partial, functools.reduce, tuple.__new__, types.SimpleNamespace, abc.ABC, abc.ABCMeta),
        *(collections.OrderedDict, collections.defaultdict, collections.deque, dataclasses.replace),
        contextlib.nullcontext,
    )
    if each not in (operator.attrgetter, operator.methodcaller)
}
# minigrad's packages whose functions act on tensors alone. What else they do, they report to the trace.
_OWN_PACKAGES = ("ops", "autograd", "tensors", "transforms", "nn", "optim", "random", "linalg", "fft", "array_api")
_OWN_MODULES = (
    "minigrad.compositions",
    "minigrad.distributions",
    "minigrad.stats",
    "minigrad.tree",
    *[f"minigrad.{name}" for name in _OWN_PACKAGES],
    "minigrad.compiler.frontend.dispatch",
)
_EINOPS = ("einops.einops", "einops.packing")  # their only state is caches
OWN_VALUES = (Op, Mode, Distribution, Transform, Constraint)  # of which minigrad may read any attribute
OWN_KINDS = (Tensor, *OWN_VALUES, nn.Module, Optimizer, GradScaler, Generator)
# Attributes that lead out of the objects that guards understand.
_SPECIAL_NAMES = {"__init__", "__post_init__", "__name__", "__class__", "__call__", "__getitem__", "__len__"}
_WRITING_METHODS = {"tofile", "dump"}


def is_own(item: Any) -> bool:
    """Whether a function or a class is minigrad's."""
    module = item.__globals__.get("__name__") if isinstance(item, types.FunctionType) else item.__module__
    return str(module).partition(".")[0] == "minigrad"


def is_pure(item: Any) -> bool:
    """Whether this function or class depends on its arguments alone, and changes nothing but those."""
    if id(item) in _PURE:
        return True
    if isinstance(item, type):
        is_builtin_error = issubclass(item, BaseException) and item.__module__ == "builtins"
        is_own_kind = is_own(item) and issubclass(item, (*OWN_KINDS, tuple, BaseException))
        return is_builtin_error or is_own_kind or issubclass(item, np.generic | Enum)
    if isinstance(item, types.FunctionType) and is_own(item):
        return str(item.__globals__["__name__"]).startswith(_OWN_MODULES)
    if isinstance(item, types.FunctionType) and item.__globals__.get("__name__") in _EINOPS:
        return True
    is_numpys = type(item) is type(np.sum) and (item in IMPLEMENTATIONS or item in COMPOSITIONS)
    return is_numpys or isinstance(item, np.ufunc)


def is_safe_attribute(name: str) -> bool:
    return name in _SPECIAL_NAMES if name.startswith("__") else name not in _WRITING_METHODS
