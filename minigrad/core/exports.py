"""The names of the public modules: their paths, and advice on those that are missing."""

from types import FunctionType
from typing import Any

# What those who know PyTorch or NumPy look for in `mg` and `mg.random`.
_INSTEAD = {
    "cat": "mg.concatenate",
    "clamp": "mg.clip",
    "from_numpy": "mg.asarray",
    "empty": "mg.zeros",
    "gather": "mg.take_along_axis",
    "index_add": "mg.scatter_add",
    "softmax": "minigrad.nn.functional.softmax",
    "log_softmax": "minigrad.nn.functional.log_softmax",
    "manual_seed": "mg.random.seed",
    "randn_like": "mg.random.normal(size=x.shape)",
    "rand_like": "mg.random.uniform(size=x.shape)",
    "randperm": "mg.random.permutation",
    "shuffle": "mg.random.permutation",
    **dict.fromkeys(["randn", "standard_normal"], "mg.random.normal(size=shape)"),
    **dict.fromkeys(["rand", "random"], "mg.random.uniform(size=shape)"),
    **dict.fromkeys(["randint", "integers"], "mg.random.randint"),
    **dict.fromkeys(["multinomial", "choice"], "mg.random.categorical, which takes logits"),
}
_IN_NUMPY = (
    "amax amin append around atleast_1d atleast_2d broadcast_arrays deg2rad fliplr flipud inner nextafter rad2deg "
    "result_type vecdot"
)
_INSTEAD |= {name: f"np.{name}, which takes tensors" for name in _IN_NUMPY.split()}


def no_such_name(module: str, name: str) -> AttributeError:
    advice = f"; use {_INSTEAD[name]}" if name in _INSTEAD else ""
    return AttributeError(f"module {module!r} has no attribute {name!r}{advice}")


def claim_names(namespace: dict[str, Any]) -> None:
    """Give the exports in a public module's `globals()` its path, which pickles and error messages then name."""
    for name in namespace["__all__"]:
        if isinstance(item := namespace.get(name), type | FunctionType) and item.__module__.startswith("minigrad."):
            item.__module__ = namespace["__name__"]
            if namespace.get(item.__qualname__) is not item:
                item.__qualname__ = name
