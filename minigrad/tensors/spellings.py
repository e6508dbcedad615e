"""The attributes of PyTorch's tensors that ours lack. Each raises an error that says what to write instead."""

from typing import NoReturn

# For the names in each key, what to use. `{}` stands for the name.
_ADVICE = {
    "data": ".detach() to read, and `with mg.no_grad(): x[...] = value` to write",
    "dim ndimension": ".ndim",
    "numel nelement": ".size",
    "element_size": ".dtype.itemsize",
    "is_floating_point is_complex": ".dtype",
    "is_cuda is_cpu get_device": ".device",
    "grad_fn": ".is_leaf or .requires_grad",
    # Types, devices and copies
    "float": ".astype(mg.float32)",
    "double": ".astype(mg.float64)",
    "half": ".astype(mg.float16)",
    "long": ".astype(mg.int64)",
    "int": ".astype(mg.int32)",
    "short": ".astype(mg.int16)",
    "byte": ".astype(mg.uint8)",
    "bool bfloat16": '.astype("{}")',
    "type_as": ".astype(dtype)",
    "cpu cuda": '.to("{}")',
    "clone": ".copy()",
    "contiguous is_contiguous pin_memory": "the tensor as it is",
    "new_zeros new_empty": "mg.zeros_like(x, shape=shape)",
    "new_ones": "mg.ones_like(x, shape=shape)",
    "new_full": "mg.full_like(x, value, shape=shape)",
    "new_tensor": "mg.tensor(data, x.dtype, device=x.device)",
    # Shapes
    "view view_as reshape_as unflatten": ".reshape(shape)",
    "unsqueeze": "mg.expand_dims(x, axis) or x[None]",
    "permute": ".transpose(*axes)",
    "swapdims": ".swapaxes(a, b)",
    "movedim moveaxis": "mg.moveaxis(x, source, destination)",
    "t": ".T",
    "expand expand_as broadcast_to": "mg.broadcast_to(x, shape)",
    "repeat_interleave": ".repeat(repeats, axis)",
    "split": "mg.split(x, indices_or_sections, axis), which takes a number of parts or places to cut, not sizes",
    "chunk tensor_split": "mg.array_split(x, parts, axis)",
    "unbind": "mg.unstack(x, axis=axis)",
    # Indices
    "narrow select": "an index, as in x[:, start:stop]",
    "index_select": ".take(indices, axis)",
    "gather take_along_dim": "mg.take_along_axis(x, indices, axis)",
    "masked_select": "x[mask]",
    "masked_fill": "mg.where(mask, value, x)",
    "where": "mg.where(condition, x, other)",
    "scatter scatter_": "mg.scatter(x, indices, values, axis)",
    "scatter_add scatter_add_": "mg.scatter_add(x, indices, values, axis)",
    "index_add index_add_": "mg.scatter_add(x, indices[:, None], rows, axis=0)",
    # Arithmetic
    "add sub mul div neg": "the operators + - * /",
    "eq ne lt le gt ge": "the operators == != < <= > >=",
    "equal": "mg.array_equal(x, other)",
    "matmul mm bmm mv": "x @ other",
    "pow": "x ** exponent",
    "rsqrt": "x ** -0.5",
    "clamp clamp_min clamp_max": ".clip(min, max)",
    "amax": ".max(axis)",
    "amin": ".min(axis)",
    "norm det": "mg.linalg.{}",
    "inverse": "mg.linalg.inv",
    "softmax log_softmax": "F.{}(x, axis)",
    "flip roll tile tril triu diag diff outer unique median cummax cummin count_nonzero nansum nanmean": "mg.{}",
    "tan sinh cosh log2 log10 erf reciprocal trunc maximum minimum remainder nan_to_num": "mg.{}",
    "isnan isinf isfinite isclose allclose logical_and logical_or logical_not": "mg.{}",
    # Writes
    "add_ addcmul_ addcdiv_": "x += value",
    "sub_": "x -= value",
    "mul_": "x *= value",
    "div_": "x /= value",
    "copy_ fill_": "x[...] = value",
    "zero_": "x[...] = 0",
    "clamp_": "x[...] = x.clip(min, max)",
    "masked_fill_": "x[mask] = value",
    "normal_": "x[...] = mg.random.normal(mean, std, x.shape)",
    "uniform_": "x[...] = mg.random.uniform(low, high, x.shape)",
    "detach_": "x = x.detach()",
    "squeeze_": "x = x.squeeze(axis)",
    "unsqueeze_": "x = mg.expand_dims(x, axis)",
}
INSTEAD = {name: advice.format(name) for names, advice in _ADVICE.items() for name in names.split()}


class _Instead:
    """A descriptor that raises with advice. A `__getattr__` on tensors would slow every attribute."""

    def __init__(self, name: str) -> None:
        self.message = f"a minigrad Tensor has no .{name}; use {INSTEAD[name]}"

    def __get__(self, *access: object) -> NoReturn:
        raise AttributeError(self.message)


class _InsteadOfData(_Instead):
    """The descriptor of `.data`, which raises on assignment too: `p.data = value` must not pass for a write."""

    __set__ = _Instead.__get__


class Spellings:
    """A base class with an attribute that raises for each of PyTorch's names that tensors lack."""

    __slots__ = ()

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in INSTEAD]


for _name in INSTEAD:
    setattr(Spellings, _name, (_InsteadOfData if _name == "data" else _Instead)(_name))
