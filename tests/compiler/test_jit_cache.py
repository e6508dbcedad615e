"""Compiled code on disk: used again, bounded, and harmless whatever happens to it."""

import errno
import hashlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from jit_checks import python, strict

import minigrad as mg

pytest.importorskip("llvmlite", exc_type=ImportError)
from minigrad.compiler.cpu import cache, machine

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="permissions differ")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIGRAD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def is_kept(key):
    """Whether the cache had this key. It is stored if not."""
    made = []
    assert cache.fetch(key, lambda: made.append(key) or key.encode() * 100) == key.encode() * 100
    return not made


# Keys that compete for room, since their files start with one digit.
A, B, C, D, E = [k for k in map(str, range(100, 300)) if hashlib.sha256(k.encode()).hexdigest()[0] == "0"][:5]


def test_a_second_process_compiles_nothing(folder):
    script = """
        import minigrad as mg
        from minigrad.compiler.cpu import machine
        made, make = [], machine._object_code
        machine._object_code = lambda *given: made.append(0) or make(*given)
        mg.set_num_threads(2)
        print(mg.jit(lambda x: (x @ x).sum() + mg.sin(x[0, 0] - 1))(mg.ones((128, 128))).item(), bool(made))
    """
    assert [python(script), python(script)] == ["2097152.0 True", "2097152.0 False"]


def test_the_key_has_the_code_the_versions_and_the_cpu(folder, monkeypatch):
    text, host = "define i64 @f() { ret i64 7 }", machine.host()
    for code, target in (text, host), (text, host), (text.replace("7", "8"), host), (text, host._replace(features="")):
        assert str(machine.Library(code, target).function("f")()) in code
    for owner, name in (machine, "VERSION"), (machine.llvm, "llvm_version_info"):
        monkeypatch.setattr(owner, name, "another")
        machine.Library(text, host)
    assert len(os.listdir(folder)) == 5


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[:-1], lambda x: x + b"0", lambda x: x[:40] + b"?" + x[41:]]
)
def test_a_damaged_file_is_made_again(folder, damage):
    is_kept("a")
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [is_kept("a"), is_kept("a")] == [False, True]


def test_a_file_under_another_name_is_not_used(folder):
    is_kept("a"), is_kept("b")
    os.replace(*folder.iterdir())
    assert not is_kept("a") and not is_kept("b")


@pytest.mark.parametrize(("limit", "value"), [("_MOST_FILES", 3), ("_MOST_BYTES", 1050)])
def test_what_was_used_longest_ago_goes_first(folder, monkeypatch, limit, value):
    monkeypatch.setattr(cache, limit, value)
    folder.mkdir(0o700)
    (folder / "0notes.code").write_text("somebody else's")
    for key in A, B, C, A, D:
        is_kept(key)
        for path in folder.iterdir():  # a second passes
            os.utime(path, (0, path.stat().st_mtime - 1))
    assert len(os.listdir(folder)) == 4 and (folder / "0notes.code").exists()
    assert [is_kept(key) for key in (A, C, D, B)] == [True, True, True, False]


@posix_only
@pytest.mark.parametrize("opened", [lambda folder: folder, lambda folder: next(folder.iterdir())])
def test_only_what_is_private_is_trusted(folder, opened):
    assert not is_kept("a") and not opened(folder).stat().st_mode & 0o077
    opened(folder).chmod(0o770)
    assert not is_kept("a")


@posix_only
def test_another_users_folder_is_not_trusted(folder, monkeypatch):
    is_kept("a")
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert not is_kept("a")


@pytest.mark.parametrize(("call", "problem"), [("open", errno.EROFS), ("replace", errno.ENOSPC)])
def test_a_read_only_or_full_disk(folder, monkeypatch, call, problem):
    def refuse(*_, **__):
        raise OSError(problem, os.strerror(problem))

    is_kept("a")
    with monkeypatch.context() as patch:
        patch.setattr(os, call, refuse), patch.setattr(os, "utime", refuse)
        found = [is_kept(key) for key in "abb"]
    assert found == [True, False, False] and len(os.listdir(folder)) == 1


def test_a_file_in_place_of_the_folder(folder):
    folder.touch()
    assert strict(lambda x: x * 1234.5)(mg.ones(1)).item() == 1234.5


def test_many_users_at_once(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_FILES", 4)
    with ThreadPoolExecutor(4) as pool:
        assert any(list(pool.map(is_kept, [A, A, A, B, A, C, A, D, A, E] * 30)))


@pytest.mark.skipif(sys.platform != "linux", reason="the folder differs")
def test_the_default_folder_and_none(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path)), monkeypatch.setenv("XDG_CACHE_HOME", "")
    monkeypatch.setenv("MINIGRAD_CACHE_DIR", ""), monkeypatch.chdir(tmp_path)
    assert not is_kept("a") and not os.listdir(tmp_path)
    monkeypatch.delenv("MINIGRAD_CACHE_DIR")
    assert not is_kept("a") and len(os.listdir(tmp_path / ".cache" / "minigrad")) == 1
