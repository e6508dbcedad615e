"""The names of the public modules: their paths, and advice on those that are missing."""

from types import FunctionType
from typing import Any

# What those who know PyTorch or NumPy look for in `mg` and its modules.
_INSTEAD = {
    "shuffle": "mg.random.permutation",
    **dict.fromkeys(["manual_seed", "randperm", "randn_like", "rand_like", "multinomial"], "mg.{}"),
    **dict.fromkeys(["randn", "standard_normal"], "mg.random.normal(size=shape)"),
    **dict.fromkeys(["rand", "random"], "mg.random.uniform(size=shape)"),
    "integers": "mg.random.randint",
    "choice": "mg.random.categorical, which takes logits",
    "randint_like": "mg.randint(low, high, x.shape)",
    "Size": "a tuple",
    "dtype": "np.dtype",
    "compile": "mg.jit, best on the whole training step",
    "func": "mg.grad, mg.vmap and mg.functional_call",
    "special": "mg.erf, mg.gammaln and the like",
    "amp": "mg.autocast(dtype) and mg.optim.GradScaler",
    "cdist": "(a[..., None, :] - b[..., None, :, :]).norm(dim=-1)",
    "bucketize": "mg.searchsorted(boundaries, x)",
    "broadcast_tensors": "np.broadcast_arrays, which takes tensors",
    "polar": "abs * mg.exp(1j * angle)",
    "view_as_complex": "x[..., 0] + 1j * x[..., 1]",
    "view_as_real": "mg.stack([x.real, x.imag], -1)",
    "logit": "(x / (1 - x)).log()",
    "diag_embed": "x[..., None] * mg.eye(x.shape[-1])",
    "kthvalue": "mg.topk(x, k, dim, descending=False, kth_only=True)",
    "var_mean": "x.var(dim=dim) and x.mean(dim=dim)",
    "std_mean": "x.std(dim=dim) and x.mean(dim=dim)",
    "logspace": "10 ** mg.linspace(start, stop, num)",
    "Function": "mg.Op",
    "set_detect_anomaly": "mg.detect_anomaly",
    "functional": "mg.jacobian, mg.hessian, mg.vjp and mg.jvp",
    "Buffer": "self.register_buffer(name, tensor)",
    **dict.fromkeys(["DataParallel", "parallel"], "mg.distributed"),
    "relu_": "x.relu_()",
    "gumbel_softmax": "((x - mg.zeros_like(x).exponential_().log()) / tau).softmax(dim)",
    **dict.fromkeys(["cholesky", "qr", "svd", "slogdet", "matrix_power"], "mg.linalg.{}"),
    **dict.fromkeys(["export", "onnx"], "mg.Graph"),
    "backends": "no setting in its place; the device 'auto' is a GPU if there is one",
}
_IN_NUMPY = (
    "append around atleast_1d atleast_2d broadcast_arrays deg2rad fliplr flipud inner nextafter rad2deg "
    "result_type vecdot"
)
_INSTEAD |= {name: f"np.{name}, which takes tensors" for name in _IN_NUMPY.split()}


def no_such_name(module: str, name: str) -> AttributeError:
    advice = f"; use {_INSTEAD[name].format(name)}" if name in _INSTEAD else ""
    return AttributeError(f"module {module!r} has no attribute {name!r}{advice}")


def claim_names(namespace: dict[str, Any]) -> None:
    """Give the exports in a public module's `globals()` its path, which pickles and error messages then name."""
    for name in namespace["__all__"]:
        if isinstance(item := namespace.get(name), type | FunctionType) and item.__module__.startswith("minigrad."):
            item.__module__ = namespace["__name__"]
            if namespace.get(item.__qualname__) is not item:
                item.__qualname__ = name
