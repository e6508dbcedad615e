"""Keeping the module tree free of cycles, which `mg.jit(module)` held within `module` would make."""

from typing import Any


def without_cycles(parent: Any, child: Any, kind: type) -> Any:
    """What `parent` is to hold for its new `child`. A jitted ancestor within it becomes a plain callable."""
    top = {"": child}
    upward = [
        (holder, name, each)
        for holder, name, each in _inside(top, kind)
        if hasattr(type(each), "_as_callable") and _leads_to(each, vars(parent), kind)
    ]
    if any(_leads_to(each, holder, kind) for _, _, each in upward for holder, _, _ in upward):
        raise TypeError("two jitted modules would be inside each other; in the inner one, hold mg.jit(outer.forward)")
    for holder, name, each in upward:
        holder[name] = each._as_callable()
    return top[""]


def _inside(attributes: dict[str, Any], kind: type) -> list[tuple[dict[str, Any], str, Any]]:
    """The modules at all depths, each after the `__dict__` that holds it and its name there."""
    found, holders, seen = [], [attributes], {id(attributes)}
    for holder in holders:
        for name, each in list(holder.items()):
            if isinstance(each, kind):
                found.append((holder, name, each))
                if id(vars(each)) not in seen:
                    seen.add(id(vars(each)))
                    holders.append(vars(each))
    return found


def _leads_to(module: Any, attributes: dict[str, Any], kind: type) -> bool:
    return any(vars(each) is attributes for _, _, each in _inside({"": module}, kind))
