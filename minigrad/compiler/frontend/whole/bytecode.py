"""Bytecode analysis: what each line of a function mentions."""

import dis
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from types import CodeType

Chain = tuple[str, ...]  # a variable, and the attributes that follow it: `np.random.rand`


class Line:
    def __init__(self) -> None:
        self.globals: list[Chain] = []
        self.cells: list[Chain] = []  # variables of enclosing functions
        self.methods: set[str] = set()  # attributes that are only called
        self.attributes: set[str] = set()
        self.matches_class = False  # whether it has a pattern, which may read any attribute
        self.formats_or_compares = False
        self.other: str | None = None  # another kind of statement that reaches for names


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@lru_cache(maxsize=256)
def lines_of(code: CodeType) -> dict[int | None, Line]:
    lines = defaultdict[int | None, Line](Line)
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for position, instruction in enumerate(instructions):
        line, opname, name = (
            lines[instruction.positions and instruction.positions.lineno],
            instruction.opname,
            instruction.argval,
        )
        if opname.endswith(("_GLOBAL", "_DEREF")):
            following = takewhile(_loads_attribute, instructions[position + 1 :]) if "LOAD" in opname else ()
            (line.globals if "GLOBAL" in opname else line.cells).append((name, *[each.argval for each in following]))
        elif opname.endswith(("_ATTR", "_METHOD")):
            (line.methods if _loads_method(instruction) else line.attributes).add(name)
        elif opname.startswith(("FORMAT_", "CONTAINS_OP")) or (opname == "COMPARE_OP" and name in ("==", "!=")):
            line.formats_or_compares = True
        elif opname == "MATCH_CLASS":
            line.matches_class = True
        elif instruction.opcode in dis.hasname or opname == "LOAD_BUILD_CLASS":
            line.other = "an import" if "IMPORT" in opname else "a class definition"
    return dict(lines)


def _loads_attribute(instruction: dis.Instruction) -> bool:
    return instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")


def _loads_method(instruction: dis.Instruction) -> bool:
    return instruction.opname == "LOAD_METHOD" or "NULL|self" in instruction.argrepr  # the latter from Python 3.12
