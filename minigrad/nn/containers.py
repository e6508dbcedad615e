"""Lists and dicts whose items are members of a module, and so are trained and saved with it."""

from collections import OrderedDict
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from itertools import groupby
from typing import Any, ClassVar, Self

from ..ops.base.axes import as_integer
from ..tensors.tensor import Tensor
from .module import Module, Parameter


class _Container(Module):
    _holds: ClassVar[type] = Module

    def _items(self) -> dict[str, Any]:
        return self._places(self._holds)

    def _checked(self, item: object) -> object:
        if self._holds is Parameter and isinstance(item, Tensor) and not isinstance(item, Parameter):
            return Parameter(item)
        if not (item is None or isinstance(item, self._holds)):
            raise TypeError(f"{type(self).__name__} holds {self._holds.__name__.lower()}s, not a {type(item).__name__}")
        return item

    def _put(self, named: Iterable[tuple[str, object]]) -> None:
        """Add or replace items: all of them, or none."""
        items = {name: self._checked(item) for name, item in named}
        for name in items:
            if self._kind_at(name) is not self._holds:
                self._check_new_name(name)
        for name, item in items.items():
            self._register(name, item, self._holds)

    def __len__(self) -> int:
        return len(self._items())

    def _member_lines(self) -> list[str]:
        return super()._member_lines() + [
            f"({name}): Parameter containing: [{each.dtype} of size {'x'.join(map(str, each.shape))}]"
            for name, each in self._members(self._holds)
            if isinstance(each, Parameter)
        ]


class _List(_Container):
    def _like(self, named: dict[str, Any]) -> Module:
        """A container of this kind, for a slice or a sum."""
        return (ModuleList if self._holds is Module else ParameterList)(named.values())

    def _name_at(self, index: int) -> str:
        names, owner = list(self._items()), type(self).__name__
        if not -len(names) <= as_integer(owner, "an index", index) < len(names):
            raise IndexError(
                f"{owner}: index {index} is out of range for {len(names)} {self._holds.__name__.lower()}(s)"
            )
        return names[index]

    def _renumber(self, items: list[Any]) -> None:
        for name in self._items():
            delattr(self, name)
        self.extend(items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items().values())

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._like(dict(list(self._items().items())[index]))
        return self.__dict__[self._name_at(index)]

    def __setitem__(self, index: int, item: Any) -> None:
        self._put([(self._name_at(index), item)])

    def __delitem__(self, index: int | slice) -> None:
        for name in list(self._items())[index] if isinstance(index, slice) else [self._name_at(index)]:
            delattr(self, name)
        self._renumber(list(self))

    def __add__(self, other: Iterable[Any]) -> Any:
        return self._like({str(number): item for number, item in enumerate([*self, *other])})

    def extend(self, items: Iterable[Any]) -> Self:
        """Add items at the end."""
        if isinstance(items, Tensor) or not isinstance(items, Iterable):
            raise TypeError(f"{type(self).__name__} takes a list of items, not a {type(items).__name__}")
        names = self._items()
        start = max([len(names), *[int(name) + 1 for name in names if name.isdecimal()]])  # a slice keeps its numbers
        self._put((str(number), item) for number, item in enumerate(items, start))
        return self

    __iadd__ = extend

    def append(self, item: Any) -> Self:
        """Add an item at the end."""
        return self.extend([item])

    def insert(self, index: int, item: Any) -> Self:
        """Add an item before position `index`. All items are renumbered."""
        items = list(self)
        items.insert(index, self._checked(item))
        self._renumber(items)
        return self

    def pop(self, index: int | slice = -1) -> Any:
        """Remove an item, and return it. The others are renumbered."""
        item = self[index]
        del self[index]
        return item


class _Dict(_Container):
    def __iter__(self) -> Iterator[str]:
        return iter(self._items())

    def __contains__(self, key: object) -> bool:
        return key in self._items()

    def __getitem__(self, key: str) -> Any:
        return self._items()[key]

    def __setitem__(self, key: str, item: Any) -> None:
        self._put([(key, item)])

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def keys(self) -> KeysView[str]:
        """The keys, in order."""
        return self._items().keys()

    def values(self) -> ValuesView[Any]:
        """The items, in order."""
        return self._items().values()

    def items(self) -> ItemsView[str, Any]:
        """The pairs of key and item, in order."""
        return self._items().items()

    def update(self, items: Any) -> None:
        """Add or replace items, given as a dict or as pairs."""
        self._put(dict(items).items())

    def pop(self, key: str) -> Any:
        """Remove an item, and return it."""
        item = self[key]
        delattr(self, key)
        return item

    def clear(self) -> None:
        """Remove all items."""
        for key in self:
            delattr(self, key)


class Sequential(_List):
    """Modules applied one after another. They are named by position, or by the keys of a single dict."""

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        super().__init__()
        named = modules[0] if len(modules) == 1 and isinstance(modules[0], Mapping) else dict(enumerate(modules))
        self._put((str(name), module) for name, module in named.items())

    def _like(self, named: dict[str, Any]) -> Module:
        return Sequential(named)

    def _checked(self, item: object) -> object:
        if item is None:
            raise TypeError("Sequential holds modules, not None; use nn.Identity()")
        return super()._checked(item)

    def __iter__(self) -> Iterator[Any]:
        return iter([value for value in self.__dict__.values() if isinstance(value, Module)])  # on every call

    def forward(self, input: Any) -> Tensor:
        for module in self:
            input = module(input)
        return input  # type: ignore[no-any-return]


class ModuleList(_List):
    """A list of modules. Unlike those in a plain list, they are trained and saved.

    >>> nn.ModuleList(nn.Linear(2, 2) for _ in range(3))
    ModuleList(
      (0-2): 3 x Linear(in_features=2, out_features=2, bias=True)
    )
    """

    def __init__(self, modules: Iterable[Module | None] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)

    def _member_lines(self) -> list[str]:
        lines = []
        for text, run in groupby(self._items().items(), lambda pair: repr(pair[1])):
            first, *rest = dict(run)
            lines.append(f"({first}-{rest[-1]}): {len(rest) + 1} x {text}" if rest else f"({first}): {text}")
        return lines


class ModuleDict(_Dict):
    """A dict of modules, in the order in which they were added."""

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        super().__init__()
        self.update(() if modules is None else modules)


class ParameterList(_List):
    """A list of parameters. A tensor that is added becomes one."""

    _holds = Parameter

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        super().__init__()
        self.extend(() if values is None else values)


class ParameterDict(_Dict):
    """A dict of parameters. A tensor that is added becomes one. As in PyTorch, a plain dict's keys are sorted."""

    _holds = Parameter

    def __init__(self, parameters: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | None = None) -> None:
        super().__init__()
        self.update(() if parameters is None else parameters)

    def update(self, items: Any) -> None:
        """Add or replace parameters, given as a dict or as pairs."""
        is_plain = isinstance(items, Mapping) and not isinstance(items, OrderedDict)
        super().update({key: items[key] for key in sorted(items)} if is_plain else items)

    def get(self, key: str, default: Any = None) -> Any:
        """The parameter under `key`, or else `default`."""
        return self._items().get(key, default)
