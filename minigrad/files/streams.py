"""Opening a path or a file object; a path is written atomically."""

import errno
import io
import os
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any, TypeAlias

from ..core.errors import FileFormatError

File: TypeAlias = str | bytes | os.PathLike[Any] | IO[bytes]

_DESCRIPTORS = "/proc/self/fd"
_SPOOLED = 1 << 26  # bytes that may wait in memory


class Source:
    """What is left of a binary stream, so that sizes can be checked before anything is allocated."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream if getattr(stream, "seekable", bool)() else io.BytesIO(stream.read())
        start = self.stream.tell()
        self.stream.seek(0, os.SEEK_END)
        self.size: int = self.stream.tell() - start
        self.stream.seek(start)
        self.start = self.read(min(self.size, 64))
        self.stream.seek(start)

    def read(self, count: int) -> bytes:
        return read_exactly(self.stream, count)


def read_exactly(stream: IO[bytes], count: int) -> bytes:
    parts = []
    while count:  # an unbuffered stream may give less than it is asked for
        parts.append(part := stream.read(count))
        if not part:
            raise FileFormatError("it was truncated while it was being read")
        count -= len(part)
    return b"".join(parts)


@contextmanager
def reading(file: File) -> Iterator[Source]:
    """The file's contents. A `FileFormatError` raised meanwhile gets the file's name."""
    with ExitStack() as stack:
        stream = stack.enter_context(_patiently(open, file, "rb")) if _is_path(file, "read") else file
        try:
            yield Source(stream)
        except FileFormatError as error:
            name = getattr(stream, "name", None)
            shown = repr(os.fsdecode(name)) if isinstance(name, str | bytes) else "the file"
            raise FileFormatError(f"cannot load {shown}: {error}") from None


def write_all(file: File, pieces: Iterable[bytes], patch: Callable[[], tuple[int, bytes]] | None = None) -> None:
    """Write to a file object, or put a new file in the place of a path.

    Once the pieces are used up, `patch` gives an offset and the bytes that belong there, such as a checksum.
    """
    with ExitStack() as stack:
        stream: Any = stack.enter_context(_replacing(file)) if _is_path(file, "write") else file
        if patch is None:
            _write(stream, pieces)
        elif _can_go_back(stream):
            _write_patched(stream, pieces, patch)
        else:
            from tempfile import SpooledTemporaryFile  # slow to import

            spool = stack.enter_context(SpooledTemporaryFile(_SPOOLED))
            _write_patched(spool, pieces, patch)
            spool.seek(0)
            _write(stream, iter(lambda: spool.read(1 << 18), b""))


def _write(stream: Any, pieces: Iterable[bytes]) -> None:
    for piece in pieces:
        while piece:  # an unbuffered stream may take less than it is given
            taken = stream.write(piece)
            if taken is None and isinstance(stream, io.RawIOBase):
                raise BlockingIOError(errno.EAGAIN, "cannot save to a non-blocking stream")
            piece = b"" if taken is None else piece[taken:]


def _write_patched(stream: Any, pieces: Iterable[bytes], patch: Callable[[], tuple[int, bytes]]) -> None:
    start = stream.tell()
    _write(stream, pieces)
    end, (offset, data) = stream.tell(), patch()
    stream.seek(start + offset)
    _write(stream, [data])
    stream.seek(end)


def _can_go_back(stream: Any) -> bool:
    """Whether written bytes can be overwritten. `seekable` is true of a gzip stream and an append-only file too."""
    raw = stream.raw if type(stream) in (io.BufferedWriter, io.BufferedRandom) else stream
    if type(raw) is not io.FileIO:
        return type(raw) is io.BytesIO
    if sys.platform == "win32":  # which does not tell whether a descriptor appends
        return raw.seekable() and "a" not in raw.mode and not isinstance(raw.name, int)
    import fcntl

    return raw.seekable() and not fcntl.fcntl(raw, fcntl.F_GETFL) & os.O_APPEND


def _is_path(file: object, method: str) -> bool:
    if isinstance(file, str | bytes | os.PathLike):
        return True
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        raise TypeError(f"the file must be a path or a file object in binary mode, not a {type(file).__name__}")
    return False


@contextmanager
def _replacing(given: Any) -> Iterator[IO[bytes]]:
    old = os.stat(given) if os.path.exists(given) else None
    if (old and not stat.S_ISREG(old.st_mode)) or not os.path.basename(given):  # a pipe, a device or a folder
        with open(given, "wb") as stream:
            yield stream
        return
    path = os.path.realpath(os.fsdecode(given))  # a link stays, and its target is replaced
    folder = os.path.dirname(path)
    temporary = os.path.join(folder, f".minigrad-{os.urandom(8).hex()}.tmp")
    try:
        if old and not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        nameless = _nameless_file(folder)
        with nameless or open(temporary, "xb") as stream:
            if old:
                _inherit(stream.fileno(), old)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
            if nameless:  # without `src_dir_fd`, which is not otherwise used, Python would not follow the link
                os.link(f"{_DESCRIPTORS}/{stream.fileno()}", temporary, src_dir_fd=stream.fileno())
        _patiently(os.replace, temporary, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(given)) if error.errno else error from None
    finally:
        with suppress(OSError):
            os.unlink(temporary)
    _sync_folder(folder)


def _patiently(function: Callable[..., Any], *args: Any) -> Any:
    """Windows refuses to replace a file that is open, and to open one that is being replaced, so wait up to 5 s."""
    for attempt in range(100 if sys.platform == "win32" else 0):
        with suppress(PermissionError):
            return function(*args)
        time.sleep(attempt / 1000)
    return function(*args)


def _nameless_file(folder: str) -> IO[bytes] | None:
    """A file that vanishes if the process is killed, where the system has such."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_DESCRIPTORS):
        with suppress(OSError):
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


def _inherit(descriptor: int, old: os.stat_result) -> None:
    """Take over the group, the owner and the permissions, as far as the user and the file system may."""
    if hasattr(os, "fchown"):
        with suppress(OSError):
            os.fchown(descriptor, -1, old.st_gid)
            os.fchown(descriptor, old.st_uid, -1)
        with suppress(OSError):
            os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


def _sync_folder(folder: str) -> None:
    with suppress(OSError):  # not every system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
