"""Bytecode analysis: the names, globals and literals that a function and its nested functions mention."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from inspect import CO_VARKEYWORDS
from itertools import dropwhile, takewhile
from types import CodeType
from typing import Any

_ANY_ATTRIBUTE = {"vars", "__dict__", "__getattribute__", "asdict", "astuple", "attrgetter", "methodcaller"}


class Mentions:
    def __init__(self, code: CodeType) -> None:
        self.strings: set[str] = set()  # its literals
        self.texts: set[str] = set()  # those, with the ones in tuples and sets, and keywords
        self.names: set[str] = set()  # all that may be attributes
        self.values: set[str] = set()  # those that are not just called
        self.imports: list[str] = []
        self.globals: dict[tuple[str, ...], str] = {}  # dotted paths, each with a line that uses it
        self.array_test: str | None = None  # a line that asks whether an argument is an array or a tensor
        self.computes_names = False  # whether it may use attributes that it does not name
        self._read(code)

    def _read(self, code: CodeType) -> None:
        self.strings.update(constant for constant in code.co_consts if type(constant) is str)
        self.texts.update(texts := list(_texts(code.co_consts)))
        self.names.update(code.co_names, texts)
        self.values.update(texts)
        if code.co_flags & CO_VARKEYWORDS:  # it may be given a dict, such as an optimizer's group, to pick from
            self.texts.update(_parameters(code))
        self.computes_names |= not _ANY_ATTRIBUTE.isdisjoint(self.names)
        instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        for position, instruction in enumerate(instructions):
            name = instruction.argval
            if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
                self._global(code, instruction, instructions[position + 1 :])
            elif instruction.opname == "IMPORT_NAME":
                self.imports.append(name)
            elif instruction.opcode in dis.hasname and not _loads_method(instruction):
                self.values.add(name)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self._read(constant)

    def _global(self, code: CodeType, use: dis.Instruction, rest: list[dis.Instruction]) -> None:
        line = f"{code.co_filename}:{use.positions and use.positions.lineno}"
        self.globals[use.argval, *[each.argval for each in takewhile(_loads_attribute, rest)]] = line
        arguments = list(takewhile(lambda each: "CALL" not in each.opname, rest))
        if use.argval in ("getattr", "setattr"):
            self.computes_names |= not _second_is_literal(arguments)
        elif use.argval == "isinstance" and any(each.argval in ("ndarray", "Tensor") for each in arguments):
            self.array_test = line if arguments[0].argval in _parameters(code) else self.array_test


def mentions(code: CodeType) -> Mentions:
    return _mentions(code, code.co_filename)  # code from two files can be equal


@lru_cache(maxsize=256)
def _mentions(code: CodeType, file: str) -> Mentions:
    return Mentions(code)


def _parameters(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _texts(constant: Any) -> Iterator[str]:
    if type(constant) is str:
        yield constant
    elif isinstance(constant, tuple | frozenset):
        for part in constant:
            yield from _texts(part)


def _second_is_literal(arguments: list[dis.Instruction]) -> bool:
    """Whether a call's second argument is a literal, as in `getattr(self.config, "rate", None)`."""
    second = next(dropwhile(_loads_attribute, arguments[1:]), None)
    return all(map(_loads_one_value, arguments)) and second is not None and second.opname == "LOAD_CONST"


def _loads_one_value(instruction: dis.Instruction) -> bool:
    """Whether this loads one value: not a function about to be called, nor two variables, as from Python 3.13."""
    return instruction.opname.count("LOAD") == 1 and not (_loads_method(instruction) or "NULL" in instruction.argrepr)


def _loads_attribute(instruction: dis.Instruction) -> bool:
    return instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")


def _loads_method(instruction: dis.Instruction) -> bool:
    return instruction.opname == "LOAD_METHOD" or "NULL|self" in instruction.argrepr  # the latter from Python 3.12
