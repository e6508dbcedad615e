"""The methods of PyTorch's that a tensor lacks. Each raises an error that says what to write instead."""

from typing import NoReturn

# For the names in each key, what to use. `{}` stands for the name.
_ADVICE = {
    "get_device": ".device",
    "grad_fn": ".is_leaf or .requires_grad",
    "is_contiguous pin_memory share_memory_ to_dense": "the tensor as it is",
    "stride data_ptr storage untyped_storage as_strided": ".numpy() for the memory, or .unfold(dim, size, step)",
    "to_sparse to_sparse_csr": "a matrix of SciPy's, which multiplies tensors",
    "new": ".new_zeros(shape) or .new_tensor(data)",
    "mH adjoint": "x.mT.conj()",
    "cholesky qr svd slogdet matrix_power": "mg.linalg.{}",
    "pinverse": "mg.linalg.pinv",
    "matrix_exp": "mg.linalg.expm",
    "logdet": "mg.linalg.slogdet",
    "kthvalue": ".topk(k, dim, descending=False, kth_only=True)",
    "mode": ".unique(return_counts=True)",
    "aminmax": ".amin(dim) and .amax(dim)",
    "dist": "(x - other).norm(p)",
    "logit": "(x / (1 - x)).log()",
    "frac": "x - x.trunc()",
    "diag_embed": "x[..., None] * mg.eye(x.shape[-1])",
    "histc": "np.histogram",
    "index_put index_put_ masked_scatter masked_scatter_": "x[index] = values",
    "scatter_reduce scatter_reduce_": "mg.scatter_add or mg.scatter_max",
    "fill_diagonal_": "np.fill_diagonal",
    "random_": "x[...] = mg.random.randint(low, high, x.shape)",
    "cross kron hypot copysign logaddexp xlogy signbit asinh acosh arcsin arccos arctan i0": "mg.{}",
    "bitwise_and bitwise_or bitwise_xor bitwise_not": "the operators & | ^ ~",
    "true_divide divide": "x / other",
    "sin_ cos_ log1p_ expm1_ trunc_ remainder_ fmod_ cumsum_": "x[...] = result",
    "resize_ resize_as_": "x = x.reshape(shape)",
    "detach_": "x = x.detach()",
    "squeeze_": "x = x.squeeze(dim)",
    "unsqueeze_": "x = x.unsqueeze(dim)",
    "t_ transpose_": "x = x.swapaxes(a, b)",
}
INSTEAD = {name: advice.format(name) for names, advice in _ADVICE.items() for name in names.split()}


class _Instead:
    """A descriptor that raises with advice. A `__getattr__` on tensors would slow every attribute."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, *access: object) -> NoReturn:
        raise AttributeError(f"a minigrad Tensor has no .{self.name}; use {INSTEAD[self.name]}")


class Advice:
    __slots__ = ()

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in INSTEAD]


for _name in INSTEAD:
    setattr(Advice, _name, _Instead(_name))
