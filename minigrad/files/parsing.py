"""Parsing JSON from a file. Parsed, it takes up to 30 times the memory of its text, so its shape is checked first."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..core.errors import FileFormatError

STRING = rb'"(?:[^"\\]++|\\.)*+"'
_MAX_DEPTH = 256


def _several(item: bytes, most: int) -> bytes:
    return rb"\s*+(?:%b\s*+,?\s*+){0,%d}+" % (item, most)


def _record(value: bytes, most: int) -> bytes:
    return rb"\{%b\}" % _several(rb"%b\s*+:\s*+%b" % (STRING, value), most)


_PLAIN = rb"(?:%b|[-+.\w]++)" % STRING
_DESCRIPTION = _record(rb"(?:%b|\[%b\])" % (_PLAIN, _several(_PLAIN, 256)), 16)
_METADATA = _record(_PLAIN, 1 << 16)
_MEMBER = rb"(?s)\s*+(%b)\s*+:\s*+(%b|%b|%b)\s*+(,|\}\s*+\Z)" % (STRING, _PLAIN, _DESCRIPTION, _METADATA)
_CHUNK = rb'(?s)(?:%b|[^"]{1,1024}+){1,1024}+' % STRING


def members(what: str, text: bytes) -> Iterator[tuple[str, Any]]:
    """The members of a JSON object, one at a time, so that a caller can stop at the first that is wrong."""
    if re.fullmatch(rb"\s*+\{\s*+\}\s*+", text):
        return
    if not (start := re.match(rb"\s*+\{", text)):
        raise FileFormatError(f"it is damaged: its {what} is not a JSON object")
    at, pattern, names = start.end(), re.compile(_MEMBER), set[str]()
    waiting: list[tuple[str, Any]] = []  # one behind, since a repeated name explains more than a wrong value
    while member := pattern.match(text, at):
        if (name := _loads(what, member[1])) in names:
            raise FileFormatError(f"it is damaged: the name {name!r:.80} occurs twice in its {what}")
        names.add(name)
        yield from waiting
        waiting = [(name, _loads(what, member[2]))]
        if member[3] != b",":
            yield from waiting
            return
        at = member.end()
    raise FileFormatError(
        f"it is damaged: its {what} is nested too deeply, too wide or not valid JSON, at {text[at : at + 40]!r}"
    )


def document(text: bytes, outline: bytes) -> Any:
    """JSON of any size. `outline` is a pattern that matches it to its end, or else up to what is out of place."""
    found = re.match(outline, text, re.DOTALL)
    if (at := found.end() if found else 0) < len(text):
        raise FileFormatError(f"its document is invalid, at {text[at : at + 40]!r}")
    at, depth, pattern = 0, 0, re.compile(_CHUNK)
    while chunk := pattern.match(text, at):  # Python's parser recurses in C
        codes = np.frombuffer(re.sub(STRING, b" ", chunk[0], flags=re.DOTALL), np.uint8) | 32  # [ becomes {
        depths = depth + np.cumsum((codes == ord("{")).view(np.int8) - (codes == ord("}")), dtype=np.int32)
        if depths.max() > _MAX_DEPTH:
            raise FileFormatError("its document is nested too deeply")
        at, depth = chunk.end(), depths[-1]
    if depth or at < len(text):
        raise FileFormatError("it is damaged: its document is not valid JSON (a bracket or a quote has no partner)")
    return _loads("document", text)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise ValueError("a name occurs twice")
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _loads(what: str, text: bytes) -> Any:
    try:
        return _DECODER.decode(text.decode())
    except ValueError as error:
        raise FileFormatError(f"it is damaged: its {what} is not valid JSON ({error})") from None
