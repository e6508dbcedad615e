"""`summary`: a model's layers, with the shapes that they give and the parameters that they hold."""

from dataclasses import dataclass
from typing import Any

from ..core import pytree
from ..nn.module import Module, Parameter
from ..tensors.transactions import sandbox
from .tables import in_bytes, table


@dataclass(frozen=True, repr=False)
class Summary:
    """A table to print, and the numbers of parameters in all and of those that require a gradient."""

    _text: str
    total: int
    trainable: int

    def __repr__(self) -> str:
        return self._text


def summary(model: Module, /, *inputs: Any, **keywords: Any) -> Summary:
    """A table of the layers of `model`, their parameter counts and, given inputs, their output shapes.

    The model is called once in evaluation mode, and is left as it was, as is the random state. A tied
    parameter counts once, in the first layer that has it.

    >>> mg.summary(nn.Linear(3, 2), mg.ones((5, 3)))
    Layer   Output  Parameters
    --------------------------
    Linear  (5, 2)           8
    --------------------------
    8 parameters (32 B), 8 trainable
    """
    if not isinstance(model, Module):
        raise TypeError(f"summary takes a Module, not a {type(model).__name__}")
    outputs = _outputs(model, inputs, keywords) if inputs or keywords else {}
    rows, counted = [], set[Parameter]()
    for path, module in model.named_modules():
        own = {parameter for _, parameter in module._members(Parameter)}
        count = f"{sum(parameter.size for parameter in own - counted):,}" if own else ""
        name = "  " * (path.count(".") + 1) + path.rpartition(".")[2] + ": " if path else ""
        calls = outputs.get(id(module), [])
        shapes = " or ".join(dict.fromkeys(calls)) + (f", {len(calls)} calls" if len(calls) > 1 else "")
        rows.append((name + type(module).__name__, shapes, f"(tied) {count}" if own & counted else count))
        counted |= own
    total, trainable = sum(p.size for p in counted), sum(p.size for p in counted if p.requires_grad)
    size = in_bytes(sum(p.size * p.dtype.itemsize for p in counted))
    foot = f"{total:,} parameters ({size}), {trainable:,} trainable"
    return Summary(table(("Layer", "Output", "Parameters"), rows, text_columns=2, foot=foot), total, trainable)


def _outputs(model: Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> dict[int, list[str]]:
    """By the `id` of each module, the shapes that each of its calls gave."""
    outputs: dict[int, list[str]] = {}

    def note(module: Module, args: Any, out: Any) -> None:
        shapes = [str(leaf.shape) for leaf in pytree.flatten(out)[0] if hasattr(leaf, "shape")]
        outputs.setdefault(id(module), []).append(" ".join(shapes) or type(out).__name__)

    attributes = [(vars(module), vars(module).copy()) for module in model.modules()]
    try:
        for module in model.modules():
            module.register_forward_hook(note)
            module.training = False
        with sandbox():
            model(*inputs, **keywords)
    finally:
        for now, before in attributes:
            now.clear()
            now.update(before)
    return outputs
