"""Whether the code that is running under a trace would catch an exception."""

import dis
from contextlib import nullcontext
from functools import lru_cache
from inspect import getattr_static
from itertools import takewhile
from types import CodeType, FrameType

from .cpython import frame_at
from .errors import is_ours

# `with` blocks that let every exception pass
_MODES = ("no_grad", "enable_grad", "inference_mode", "set_grad_enabled", "autocast", "errstate", "nullcontext")
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")


def is_under_handler(caller: FrameType) -> bool:
    """Whether a `try` or a `with` is open in the user's code, between here and that frame."""
    frame: FrameType | None = frame_at(1)
    while frame and frame is not caller:
        code = frame.f_code
        if code.co_exceptiontable and not is_ours(code):
            variables = _managers(code, code.co_filename, frame.f_lasti)
            if variables is None or not all(_holds_mode(frame, *chain) for chain in variables):
                return True
        frame = frame.f_back
    return False


def _holds_mode(frame: FrameType, name: str, *attributes: str) -> bool:
    code = frame.f_code
    is_local = name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    value = (frame.f_locals if is_local else frame.f_globals).get(name)
    for attribute in attributes:
        value = getattr_static(value, attribute, None)
    kind = type(value)
    return kind is nullcontext or (kind.__name__ in _MODES and kind.__module__ == "minigrad")


@lru_cache(maxsize=1024)
def _managers(code: CodeType, file: str, offset: int) -> list[tuple[str, ...]] | None:
    """The variables whose `with` blocks are open, as in `with self.context:`. None if another block may catch."""
    bytecode = dis.Bytecode(code)
    instructions, entries = list(bytecode), bytecode.exception_entries  # type: ignore[attr-defined]
    blocks = []
    while entry := next((each for each in entries if each.start <= offset < each.end), None):
        offset = entry.target
        first, second = [*[each for each in instructions if each.offset >= offset][:2], instructions[-1]][:2]
        if first.opname == "PUSH_EXC_INFO":  # any other handler cleans up, and raises again
            if second.opname != "WITH_EXCEPT_START" or not second.positions:
                return None
            blocks.append(second.positions.lineno)
    variables = []
    for line in set(blocks):
        own = [each for each in instructions if each.positions and each.positions.lineno == line]
        entered = [chain for at in range(len(own)) if (chain := _entered(own[at:]))]
        if blocks.count(line) > len(entered) + sum(each.argval in _MODES for each in own):
            return None
        variables += entered
    return variables


def _entered(instructions: list[dis.Instruction]) -> tuple[str, ...]:
    """The variable and its attributes, if these instructions begin by loading one and entering it."""
    first, *rest = instructions
    attributes = [each.argval for each in takewhile(lambda each: each.opname == "LOAD_ATTR", rest)]
    then = [each.opname for each in rest[len(attributes) :][:2]]
    is_entered = then[:1] == ["BEFORE_WITH"] or then == ["COPY", "LOAD_SPECIAL"]  # before Python 3.14, and since
    is_variable = first.opname.startswith(_LOADS) and isinstance(first.argval, str)
    return (first.argval, *attributes) if is_variable and is_entered else ()
