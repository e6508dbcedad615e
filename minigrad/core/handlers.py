"""Whether the code that is running under a trace would catch an exception."""

import dis
from functools import lru_cache
from types import CodeType, FrameType

from .cpython import frame_at
from .errors import is_ours

# `with` blocks that let every exception pass
_MODES = ("no_grad", "enable_grad", "inference_mode", "set_grad_enabled", "autocast", "errstate")


def is_under_handler(caller: FrameType) -> bool:
    """Whether a `try` or a `with` is open in the user's code, between here and that frame."""
    frame: FrameType | None = frame_at(1)
    while frame and frame is not caller:
        code = frame.f_code
        if code.co_exceptiontable and not is_ours(code) and _catches(code, code.co_filename, frame.f_lasti):
            return True
        frame = frame.f_back
    return False


@lru_cache(maxsize=1024)
def _catches(code: CodeType, file: str, offset: int) -> bool:
    bytecode = dis.Bytecode(code)
    instructions, entries = list(bytecode), bytecode.exception_entries  # type: ignore[attr-defined]
    blocks = []
    while entry := next((each for each in entries if each.start <= offset < each.end), None):
        offset = entry.target
        first, second = [*[each for each in instructions if each.offset >= offset][:2], instructions[-1]][:2]
        if first.opname == "PUSH_EXC_INFO":  # any other handler cleans up, and raises again
            if second.opname != "WITH_EXCEPT_START" or not second.positions:
                return True
            blocks.append(second.positions.lineno)
    named = [each.positions and each.positions.lineno for each in instructions if each.argval in _MODES]
    return any(blocks.count(line) > named.count(line) for line in blocks)
