"""Writing tables as a FlatBuffer: afresh, or each value in the place that it has in an earlier file.

Either way the result is a list of pieces, among which weights are neither read nor computed.
"""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

import flatbuffers

from gir import dtypes
from gir.dialects.tflite.format import schema
from gir.dialects.tflite.format.reading import Reader
from gir.dialects.tflite.format.schema import IDENTIFIER, UNKNOWN, Field, Form, Table
from gir.errors import GirError
from gir.io import storage
from gir.io.storage import Piece, Span, Stored
from gir.ir.tensor import Tensor, same_bytes

ALIGNMENT = 16
MAX_SIZE = 2**31 - 1

_PREPEND = {"?": "Bool", "b": "Int8", "B": "Uint8", "h": "Int16", "H": "Uint16", "i": "Int32", "I": "Uint32"}
_PREPEND |= {"q": "Int64", "Q": "Uint64", "f": "Float32", "d": "Float64"}
_UNSIGNED = {1: "B", 2: "H", 4: "I", 8: "Q"}


class Outside(NamedTuple):
    """Bytes that lie after the FlatBuffer. This is the value of the field that holds their offset in the file."""

    data: Piece


def _number(field: Field, value: Any) -> Any:
    return field.enumeration.codes.get(value, value) if field.enumeration else value


def _vector_bytes(field: Field, value: Any) -> tuple[int, Piece]:
    """How many items it has, and their bytes."""
    if field.form is Form.INTS:
        return len(value), struct.pack(f"<{len(value)}i", *value)
    if field.form is Form.NUMBERS:
        dtype = dtypes.named(field.item)
        tensor = value if isinstance(value, Tensor) else Tensor.of(value, dtype)
        tensor = tensor if tensor.dtype is dtype else Tensor.of(tensor.numpy(), dtype)
        return tensor.size, tensor.payload()
    data = schema.text_bytes(value) if field.form is Form.STRING else value
    return len(data), data


def build(model: Table) -> Piece:
    return _Building().finish(model)


class _Building:
    """The library builds from the end backwards, so what is to follow its part has offsets below zero."""

    def __init__(self) -> None:
        self._builder = builder = flatbuffers.Builder(1 << 16)
        self._prepend = {code: getattr(builder, f"Prepend{name}") for code, name in _PREPEND.items()}
        self._tail: list[Piece] = []
        self._tail_size = 0
        self._outside: list[tuple[int, Piece]] = []  # Each with the place of the field that is to hold its offset.

    def finish(self, model: Table) -> Piece:
        builder = self._builder
        builder.Prep(ALIGNMENT, 0)
        builder.Finish(self._table("Model", model), IDENTIFIER)
        head = builder.Output()
        for from_end, data in self._outside:  # They come last, since the runtime verifies only the first 2 GiB.
            struct.pack_into("<Q", head, len(head) - from_end, len(head) + self._append(data))
        return storage.join([bytes(head), *self._tail])

    def _append(self, data: Piece, prefix: bytes = b"") -> int:
        padding = -(self._tail_size + len(prefix)) % ALIGNMENT
        self._tail += [bytes(padding) + prefix, data]
        self._tail_size += padding + len(prefix) + len(data)
        return self._tail_size - len(data)

    def _table(self, name: str | int, table: Table) -> int:
        builder, (slots, fields) = self._builder, schema.layout(name)
        numbers, offsets, outside = [], [], []
        for key, value in table.items():
            if key == UNKNOWN:
                if any(may_be_offset for _, _, may_be_offset in value):
                    raise GirError(
                        "this TFLite file can be copied but not changed, since it has options newer than gir"
                    )
                slots = max(slot for slot, _, _ in value) + 1
                numbers += [(slot, _UNSIGNED[len(data)], int.from_bytes(data, "little")) for slot, data, _ in value]
                continue
            field = fields[key]
            if type(value) is Outside:
                outside.append((field.slot, value.data))
            elif field.form is Form.SCALAR:
                # A file that nowhere has `has_rank` is an old one, in which an empty shape is a scalar's.
                if value != field.default or key == "has_rank":
                    numbers.append((field.slot, field.code, _number(field, value)))
            elif field.form is Form.UNION:
                numbers.append((field.slot - 1, "B", _number(field, value[0])))
                offsets.append((field.slot, self._table(*value)))
            else:
                offsets.append((field.slot, self._pointee(field, value)))
        builder.StartObject(slots)
        for slot, data in outside:
            builder.PrependUint64(0)
            builder.Slot(slot)
            self._outside.append((builder.Offset(), data))
        for slot, offset in offsets:
            builder.PrependUOffsetTRelative(offset)
            builder.Slot(slot)
        for slot, code, number in numbers:
            self._prepend[code](number)
            builder.Slot(slot)
        return int(builder.EndObject())

    def _pointee(self, field: Field, value: Any) -> int:
        builder = self._builder
        if field.form is Form.TABLE:
            return self._table(field.item, value)
        if field.form is Form.TABLES:
            offsets = [self._table(field.item, table) for table in value]
            builder.StartVector(4, len(offsets), 4)
            for offset in reversed(offsets):
                builder.PrependUOffsetTRelative(offset)
            return int(builder.EndVector())
        if field.form is Form.STRING:
            return int(builder.CreateString(schema.text_bytes(value)))
        count, data = _vector_bytes(field, value)
        if field.form is Form.BYTES:
            return 4 - self._append(data, struct.pack("<I", count))
        data = storage.read(data)
        builder.StartVector(1, len(data), 4 if field.form is Form.INTS else 8)
        builder.head -= len(data)
        builder.Bytes[builder.head : builder.head + len(data)] = data
        builder.vectorNumElems = count
        return int(builder.EndVector())


def lay_out_like(earlier: Stored, model: Table) -> Piece | None:
    """The tables in the layout of an earlier file, if every value has a place of its size there.

    Builders differ in the order of objects, in padding and in which defaults they spell out, so only this gives an
    unchanged model its old bytes.
    """
    placing = _Placing(earlier)
    try:
        placing.table("Model", placing.reader.follow(0), model)
    except _DoesNotFit:
        return None
    return placing.pieces()


class _DoesNotFit(Exception):
    pass


def _fit(condition: object) -> None:
    if not condition:
        raise _DoesNotFit


class _Placing:
    def __init__(self, earlier: Stored) -> None:
        self.reader = Reader(earlier)
        self._whole = earlier if isinstance(earlier, Span) else Span(earlier, 0, len(earlier))
        self._changes: dict[int, Piece] = {}  # By their places: the values that are not as they were.
        self._kept: set[int] = set()

    def pieces(self) -> Piece | None:
        if not self._kept.isdisjoint(self._changes):  # Two values had one place, and now differ.
            return None
        pieces: list[Piece] = []
        end = 0
        for at, piece in sorted(self._changes.items()):
            pieces += [self._whole.slice(end, at), piece]
            end = at + len(piece)
        return storage.join([*pieces, self._whole.slice(end, len(self._whole))])

    def table(self, name: str | int, at: int, table: Table) -> None:
        reader = self.reader
        packing, fields, _ = reader.plan(name, at)
        rest = dict(table)
        for (field, place, code_place), old in zip(fields, packing.unpack_from(reader.view, at), strict=True):
            value = rest.pop(field.name, field.default)
            if type(value) is Outside:
                self._put(old, value.data)
            elif field.form is Form.SCALAR:
                if (number := _number(field, value)) == old:
                    self._kept.add(at + place)
                else:
                    self._put(at + place, struct.pack(f"<{field.code}", number))
            elif field.form is Form.UNION:
                _fit(reader.member(field, at, code_place) == (value[0] if value else 0))
                if value:
                    self.table(value[0], at + place + old, value[1])
            else:
                _fit(value is not None)
                self._pointee(field, at + place + old, value)
        known = schema.layout(name).fields
        _fit(all(key == UNKNOWN or value == known[key].default for key, value in rest.items()))

    def _pointee(self, field: Field, at: int, value: Any) -> None:
        if field.form is Form.TABLE:
            return self.table(field.item, at, value)
        room = self.reader.follow(at) - at
        if field.form is Form.TABLES:
            _fit(len(value) == room)
            for index, table in enumerate(value, 1):
                self.table(field.item, self.reader.follow(at + 4 * index), table)
        else:
            count, data = _vector_bytes(field, value)
            _fit(count == room)
            self._put(at + 4, data)

    def _put(self, at: int, data: Piece) -> None:
        _fit(at + len(data) <= len(self._whole))
        old = self._whole.slice(at, at + len(data))
        if isinstance(data, bytes):
            is_kept = data == self.reader.view[at : at + len(data)]
        else:
            is_kept = isinstance(data, Span) and (data.source, data.start) == (old.source, old.start)
        if is_kept or (not isinstance(data, bytes) and same_bytes(data, old)):
            self._kept.add(at)
        else:
            _fit(at not in self._changes)
            self._changes[at] = data
