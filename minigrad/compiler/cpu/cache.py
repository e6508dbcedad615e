"""The compilation cache: object code on disk. Whatever goes wrong here costs a recompilation, and nothing else."""

import hashlib
import os
import re
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

# For the files whose names start with one digit, so that a miss looks at a sixteenth of the cache.
_MOST_BYTES, _MOST_FILES = 8 << 20, 64
_OURS = re.compile(r"[0-9a-f]{64}\.code(\.\w+)?")  # with a suffix while it is written; other files are left alone


def fetch(key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gave for this key, in this process or an earlier one."""
    if (folder := _folder()) is None:
        return make()
    path = folder / f"{hashlib.sha256(key.encode()).hexdigest()}.code"
    if (code := _read(path)) is None:
        code = make()
        with suppress(OSError):
            _trim(folder, path.name[0], len(code))
            _write(path, code)
    return code


def _folder() -> Path | None:
    with suppress(OSError, RuntimeError):  # the latter if there is no home
        if (chosen := os.environ.get("MINIGRAD_CACHE_DIR")) != "":
            folder = Path(chosen).expanduser() if chosen else _user_cache_folder() / "minigrad"
            folder.mkdir(0o700, parents=True, exist_ok=True)
            return folder if _is_private(folder.stat()) else None
    return None


def _user_cache_folder() -> Path:
    chosen = Path(os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME", ""))
    default = "Library/Caches" if sys.platform == "darwin" else ".cache"
    return chosen if chosen.is_absolute() else Path.home() / default


def _is_private(status: os.stat_result) -> bool:
    """Whether only this user can write to a file or folder. Anyone who can could make this process run anything."""
    return sys.platform == "win32" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    with suppress(OSError), path.open("rb") as file:
        checksum, code = file.read(32), file.read(16 * _MOST_BYTES)
        if _is_private(os.fstat(file.fileno())) and checksum == _checksum(path, code):
            with suppress(OSError):
                os.utime(path)
            return code
    return None


def _write(path: Path, code: bytes) -> None:
    descriptor, draft = tempfile.mkstemp(prefix=f"{path.name}.", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(_checksum(path, code) + code)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _trim(folder: Path, digit: str, needed: int) -> None:
    """Evict the least recently used files that start with `digit`, until one more fits."""
    files = []
    for name in [name for name in os.listdir(folder) if name[0] == digit and _OURS.fullmatch(name)]:
        with suppress(OSError):  # another process may be trimming too
            status = os.stat(path := os.path.join(folder, name))
            files.append((status.st_mtime_ns, status.st_size, path))
    for count, (_, size, path) in enumerate(sorted(files, reverse=True), 2):
        needed += size
        if needed > _MOST_BYTES or count > _MOST_FILES:
            with suppress(OSError):
                os.unlink(path)
