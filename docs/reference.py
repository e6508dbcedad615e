"""The reference, generated from signatures and docstrings. Run this file to rewrite `reference.md`.

That page has the first paragraph of each docstring. The site, which `conf.py` builds, has all of it.
"""

import inspect
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

import minigrad as mg
import minigrad.nn.einops
import minigrad.testing.strategies

PAGE = Path(__file__).with_suffix(".md")
HEADER = """\
<!-- Generated from the docstrings by `make reference`. -->
# Reference

Every public name. `help(mg.topk)` gives a whole docstring, and so does the site that `make docs` builds. These names
[stay as they are](architecture.md#compatibility) in later releases, as do the members of results that the manual names.
Everything else is private.

- A method that is also a function of `mg` has the tensor as that function's first argument, such as `x` or `a`.
- `dim=` and `keepdim=` are accepted for `axis=` and `keepdims=`; see [Coming from PyTorch](pytorch.md).
- A class lists what it adds to its base, and a layer its `forward` if that takes several arguments.
"""
RAISING = ("_Instead", "Lacking")  # PyTorch's spellings that exist only to say what to write instead


class Entry(NamedTuple):
    name: str
    kind: str  # as Sphinx calls it
    signature: str
    doc: str
    members: tuple = ()


class Verbatim(str):
    __repr__ = str.__str__


def shown(default):
    """A default value, in words that do not depend on the version of Python or NumPy."""
    if isinstance(default, type(None) | int | float | str | tuple):
        return repr(default)
    return default.name if isinstance(default, np.dtype) else getattr(default, "__name__", "...")


def signature(function, *, is_bound=False):
    parameters = list(inspect.signature(function).parameters.values())
    if is_bound and parameters[0].kind != inspect.Parameter.VAR_POSITIONAL:
        del parameters[0]
    plain = [
        x.replace(annotation=x.empty, default=x.empty if x.default is x.empty else Verbatim(shown(x.default)))
        for x in parameters
    ]
    return str(inspect.Signature(plain))


def is_ours(kind):
    return kind.__module__.startswith("minigrad")


def modules(module=mg):
    yield module
    for item in [getattr(module, name) for name in sorted(module.__all__)]:
        if inspect.ismodule(item) and item.__name__.startswith(f"{module.__name__}."):
            yield from modules(item)


OPTIONAL = [minigrad.nn.einops, minigrad.testing.strategies]  # in no `__all__`, since they need other packages
MODULES = sorted([*modules(), *OPTIONAL], key=lambda x: ("array_api" in x.__name__, x.__name__))
EXPORTS = {module: {name: getattr(module, name) for name in module.__all__} for module in MODULES}
CLASSES = {item for names in EXPORTS.values() for item in names.values() if inspect.isclass(item)}


def own_doc(item):
    return inspect.cleandoc(item.__doc__ or "")


def members(kind):
    bases = [base for base in kind.__mro__[1:] if base in CLASSES]
    owners = [x for x in kind.__mro__ if is_ours(x) and not any(issubclass(base, x) for base in bases)]
    found = {name: member for owner in reversed(owners) for name, member in vars(owner).items()}
    for name, member in sorted(found.items(), key=lambda pair: pair[0].lower()):
        if name[0] == "_" or type(member).__name__ in RAISING:
            continue
        function = getattr(member, "__func__", member)
        if inspect.isfunction(function):
            form = "method", signature(function, is_bound=not isinstance(member, staticmethod))
        elif hasattr(member, "fget") or hasattr(member, "func"):
            form = "property", ""
        else:
            continue
        inherited = [inspect.getdoc(getattr(base, name)) for base in bases if hasattr(base, name)]
        doc = own_doc(function) or next(filter(None, inherited), "")
        if doc not in inherited or (name == "forward" and "," in form[1]):
            yield Entry(name, *form, doc)


def entry(name, item):
    if inspect.isclass(item):
        constructor = next((x for x in (item.__init__, item.__new__) if inspect.isfunction(x)), None)
        call = signature(constructor, is_bound=True) if constructor else "" if issubclass(item, Exception) else "()"
        return Entry(name, "class", call, own_doc(item), tuple(members(item)))
    if inspect.isroutine(item):
        return Entry(name, "function", signature(item), own_doc(item))
    if isinstance(item, np.dtype):
        return Entry(name, "data", "", f"The dtype {item.name}.")
    if isinstance(item, type(None) | float | str):
        return Entry(name, "data", "", f"The constant `{item!r}`.")
    is_namespace = not any(inspect.isclass(x) and isinstance(item, x) for x in CLASSES) and not hasattr(item, "dtype")
    parts = inspect.getmembers(item, inspect.isfunction) if is_namespace else []
    doc = own_doc(item) if is_ours(type(item)) or "__doc__" in vars(item) else ""
    return Entry(name, "data", "", doc, tuple(entry(*part) for part in parts if part[0][0] != "_"))


def sections():
    """For each module: its entries, and in the array API, the names that are those of another module."""
    for module, names in EXPORTS.items():
        home = mg.linalg if module.__name__.endswith("linalg") else mg
        shared = [name for name, item in names.items() if item is EXPORTS[home].get(name, ...)]
        shared = sorted(shared) if "array_api" in module.__name__ else []
        own = [name for name in names if name not in shared and not inspect.ismodule(names[name])]
        note = f"These are those of `{home.__name__}`: {', '.join(f'`{name}`' for name in shared)}." if shared else ""
        yield module, [entry(name, names[name]) for name in sorted(own, key=lambda x: (x.lower(), x))], note


def summary(doc):
    return " ".join(doc.partition("\n\n")[0].split())


def brief(entry, indent=""):
    line = f"{indent}- `{entry.name}{entry.signature}`: {summary(entry.doc)}\n"
    return line + "".join(brief(member, f"{indent}  ") for member in entry.members)


def full(entry, prefix="", fence="::::"):
    doc = re.sub(r"^>>> .*?(?=\n\n|\Z)", r"```pycon\n\g<0>\n```", entry.doc, flags=re.MULTILINE | re.DOTALL)
    inner = "" if entry.kind == "class" else f"{entry.name}."  # Sphinx qualifies only the members of classes
    members = "".join(full(member, inner, fence[1:]) for member in entry.members)
    return f"{fence}{{py:{entry.kind}}} {prefix}{entry.name}{entry.signature}\n\n{doc}\n\n{members}{fence}\n\n"


def page(*, for_site=False):
    parts = [HEADER]
    for module, entries, note in sections():
        parts += [f"## `{module.__name__}`\n", f"{summary(own_doc(module))} {note}".strip() + "\n"]
        if for_site:
            parts += [f"```{{py:module}} {module.__name__}\n```\n", *map(full, entries)]
        else:
            parts.append("".join(map(brief, entries)))
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8", newline="\n")
