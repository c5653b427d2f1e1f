"""Protobuf's text form, for messages that hold weights.

Protobuf's own parser and printer do the work, but they are slow on long strings and long lists of numbers, and the
parser takes 40 times a string's length in memory. So they get a short stand-in for each, which is replaced afterwards.
"""

from __future__ import annotations

import contextlib
import io
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import text_encoding, text_format
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message import Message

from gir.errors import GirError
from gir.io import files, storage
from gir.io.storage import Buffer, Piece, Rope, Stored

_LONG_STRING = 256
_LONG_LIST = 32
_BLOCK = 1 << 16  # How many bytes or numbers are converted at a time.

# A stand-in is a mark that no file has, and an index. In a list, the mark is two numbers that every type can hold.
_MARK = secrets.token_hex(16).encode()
_FIRST, _SECOND = ((1 << 23) + secrets.randbits(23) for _ in range(2))
_MARKED = re.compile(rb"%b(\d+);" % _MARK)
_PRINTED = re.compile(
    rb"(?m)%b(\d+);|^( *\w+: )%d(?:\.0)?\n(?:\2)%d(?:\.0)?\n\2(\d+)(?:\.0)?\n" % (_MARK, _FIRST, _SECOND)
)
_NUMBER_TYPES: dict[int, Callable[[bytes], float]] = {
    **dict.fromkeys((Field.CPPTYPE_FLOAT, Field.CPPTYPE_DOUBLE), float),
    **dict.fromkeys((Field.CPPTYPE_INT32, Field.CPPTYPE_INT64, Field.CPPTYPE_UINT32, Field.CPPTYPE_UINT64), int),
}

_NUMBER = (
    rb"(?:-?(?:0|[1-9]\d*)(?:\.\d+)?(?:e[-+]?\d+)?|-?inf|nan)"  # The spellings that Python reads as protobuf does.
)
_TOKEN = re.compile(
    rb"""\#.* | "(?:[^"\\\n]|\\.){0,%(short)d}" | '(?:[^'\\\n]|\\.){0,%(short)d}' | (?P<quote>["'])
    | (?<![\w.+-]) (?P<label>\w+:\ ?) %(number)b \s+ (?: (?P=label) %(number)b \s+ ){%(long)d,4096}
    | (?<=[\[,]) (?P<items> (?: \s* %(number)b , ){%(long)d,4096} )"""
    % {b"short": _LONG_STRING, b"long": _LONG_LIST, b"number": _NUMBER},
    re.VERBOSE,
)
_LINE_END = re.compile(rb"\n|\Z")
_UNICODE = re.compile(rb"\\[uUN]")
_BETWEEN_ESCAPES = re.compile(rb"(?<!\\)\\|(?<=[^\\]{32})|\Z")
_ESCAPES = np.array([text_encoding.CEscape(bytes([byte]), False) for byte in range(256)], "S4").view(np.uint32)


def _fields(root: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Each message's fields of bytes and lists of numbers, with their values. What an Any holds is left alone."""
    pending = [root]
    while pending:
        message = pending.pop()
        for field, value in () if message.DESCRIPTOR.full_name == "google.protobuf.Any" else message.ListFields():
            if isinstance(value, Message):
                pending.append(value)
            elif field.type == Field.TYPE_MESSAGE:
                items = value.values() if isinstance(value, Mapping) else value
                pending += [item for item in items if isinstance(item, Message)]
            elif field.type == Field.TYPE_BYTES or (field.cpp_type in _NUMBER_TYPES and isinstance(value, Sequence)):
                yield message, field, value


def _change_bytes(message: Any, field: Any, value: Any, change: Callable[[bytes], bytes]) -> None:
    if isinstance(value, bytes):
        setattr(message, field.name, change(value))
    else:
        value[:] = list(map(change, value))


# Reading


class _Part(NamedTuple):
    """A range of the text that protobuf's parser is spared."""

    start: int
    end: int
    stand_in: bytes
    label: bytes = b""  # Of numbers: what stands beside each.
    is_broken: bool = False  # A string that never ends. The message about that shows only how it begins.


def parse(stored: Stored, message: Any, pool: Any) -> None:
    """Fill an empty message. Where a stand-in is in doubt, protobuf gets the real text, and has the last word."""
    text = storage.view(stored)
    parts = dict(enumerate(_long_parts(text)))
    while True:
        abridged, lines = _abridged(text, parts)
        try:
            text_format.MergeLines(_lines(files.as_text(abridged)), message, descriptor_pool=pool)
            doubtful = _restore(message, text, parts) if parts else []
        except (text_format.ParseError, RecursionError) as error:
            line = error.GetLine() if isinstance(error, text_format.ParseError) else None
            doubtful = [index for index, part in parts.items() if line in lines[index] and not part.is_broken]
            if not doubtful:
                raise GirError(f"its text cannot be read: {' '.join(str(error).split())[:300]}") from None
        if not doubtful:
            return
        for index in doubtful:
            del parts[index]
        message.Clear()


def _long_parts(text: Buffer) -> Iterator[_Part]:
    position, index, line_end = 0, 0, 0
    while token := _TOKEN.search(text, position):
        start, position = token.span()
        if token["quote"]:
            if line_end < position:
                line_end = next(_LINE_END.finditer(text, position)).start()
            end = _closing_quote(text, token["quote"], position, line_end)
            if end < line_end:
                yield _Part(position, end, b"%b%d;" % (_MARK, index))
            else:
                beginning = bytes(text[position : min(end, position + storage.SMALL)])
                yield _Part(position, end, beginning.decode(errors="ignore").rstrip("\\'\"").encode(), is_broken=True)
            position = end + 1
        elif label := token["label"] or (token["items"] and b","):
            spelling = b" %d," if token["items"] else label + b"%d "
            stand_in = b"".join(spelling % number for number in (_FIRST, _SECOND, index))
            yield _Part(start, position, stand_in + b"\n" * token[0].count(b"\n"), label)
        else:
            continue
        index += 1


def _closing_quote(text: Buffer, quote: bytes, start: int, line_end: int) -> int:
    # The pattern passes over a quote behind one backslash, which nearly all are.
    for found in re.compile(rb"%b(?<![^\\]\\.)" % quote).finditer(text, start, line_end):
        before = found.start()
        while text[before - 1] == ord("\\"):
            before -= 1
        if (found.start() - before) % 2 == 0:
            return found.start()
    return line_end


def _abridged(text: Buffer, parts: Mapping[int, _Part]) -> tuple[bytes, dict[int, range]]:
    """The text with stand-ins, and the numbers of the lines that each is on."""
    pieces, lines = [], {}
    position, line = 0, 1
    for index, part in parts.items():
        pieces += [before := bytes(text[position : part.start]), part.stand_in]
        first = line + before.count(b"\n")
        position, line = part.end, first + part.stand_in.count(b"\n")
        lines[index] = range(first, line + 1)
    return b"".join([*pieces, text[position:]]), lines


def _lines(text: str) -> Iterator[str]:
    """Those of `split`, which all at once would take several times the text's memory."""
    start = 0
    while (end := text.find("\n", start + _BLOCK)) >= 0:
        yield from text[start:end].split("\n")
        start = end + 1
    yield from text[start:].split("\n")


def _restore(root: Any, text: Buffer, parts: Mapping[int, _Part]) -> list[int]:
    """Replace the stand-ins, and return those for which that failed."""
    left = dict(parts)

    def string(marked: re.Match[bytes]) -> bytes:
        part = parts[index := int(marked[1])]
        if (decoded := _unescaped(text, part.start, part.end)) is not None:
            del left[index]
        return decoded or b""

    for message, field, value in _fields(root):
        if field.type == Field.TYPE_BYTES:
            _change_bytes(message, field, value, lambda data: _MARKED.sub(string, data))
        elif _FIRST in (numbers := list(value)):
            del value[:]
            position = 0
            while position < len(numbers):
                if numbers[position : position + 2] == [_FIRST, _SECOND]:
                    part = parts[index := int(numbers[position + 2])]
                    words = bytes(text[part.start : part.end]).replace(part.label, b" ").split()
                    with contextlib.suppress(ValueError):  # A fraction among integers, or one out of range.
                        value.extend(list(map(_NUMBER_TYPES[field.cpp_type], words)))
                        del left[index]
                    position += 3
                else:
                    value.append(numbers[position])
                    position += 1
    return list(left)


def _unescaped(text: Buffer, start: int, end: int) -> bytes | None:
    """The bytes that a string spells, unless it is faulty or has what printers of bytes never write."""
    decoded = io.BytesIO()
    while start < end:
        cut = next(_BETWEEN_ESCAPES.finditer(text, min(start + _BLOCK, end), end)).start()
        block, start = bytes(text[start:cut]), cut
        if not block.isascii() or _UNICODE.search(block.replace(b"\\\\", b"")):
            return None
        try:
            decoded.write(block.decode("unicode_escape").encode("latin-1"))
        except ValueError:
            return None
    return decoded.getvalue()


# Writing


def printed(message: Any, pool: Any) -> Piece:
    """The message's text. The message is used up."""
    strings: list[Piece] = []
    lists: list[list[bytes]] = []

    def stand_in(data: bytes) -> bytes:
        if len(data) < _LONG_STRING:
            return data
        strings.append(Rope([_escaped(data[start : start + _BLOCK]) for start in range(0, len(data), _BLOCK)]))
        return b"%b%d;" % (_MARK, len(strings) - 1)

    for holder, field, value in _fields(message):
        if field.type == Field.TYPE_BYTES:
            _change_bytes(holder, field, value, stand_in)
        elif len(value) >= _LONG_LIST:
            blocks = (value[start : start + _BLOCK] for start in range(0, len(value), _BLOCK))
            numbers = map(_shortest, blocks) if field.cpp_type == Field.CPPTYPE_FLOAT else blocks
            lists.append([" ".join(map(str, block)).encode() for block in numbers])
            value[:] = _FIRST, _SECOND, len(lists) - 1
    text = text_format.MessageToString(message, descriptor_pool=pool).encode()
    pieces: list[Piece] = []
    position = 0
    for found in _PRINTED.finditer(text):
        pieces.append(text[position : found.start()])
        position, (string, label, listed) = found.end(), found.groups()
        if string:
            pieces.append(strings[int(string)])
        else:
            pieces += [label + block.replace(b" ", b"\n" + label) + b"\n" for block in lists[int(listed)]]
    return Rope([*pieces, text[position:]])


def _escaped(data: bytes) -> bytes:
    return _ESCAPES[np.frombuffer(data, np.uint8)].tobytes().translate(None, b"\0")


def _shortest(numbers: Sequence[float]) -> list[float]:
    """Single-precision numbers as protobuf prints them: with the fewest digits, from six, that give them back."""
    exact = np.array(numbers)
    rounded, places = exact.copy(), np.flatnonzero(np.isfinite(exact))
    for digits in range(6, 10):
        rounded[places] = list(map(float, (f"%.{digits}g " * places.size % tuple(exact[places].tolist())).split()))
        with np.errstate(over="ignore"):
            places = places[rounded[places].astype(np.float32) != exact[places]]
    return list(rounded.tolist())
