"""Reading a FlatBuffer into tables.

The accessors of `flatbuffers.Table` check no bounds, and take a dozen calls for a field. Here every table of one layout
is unpacked by one `struct.Struct`, and large vectors of bytes stay in the file.
"""

from __future__ import annotations

import struct
from itertools import pairwise
from typing import Any, NamedTuple

from gir import dtypes
from gir.dialects.tflite.format import schema
from gir.dialects.tflite.format.schema import UNKNOWN, Field, Form, Table
from gir.errors import GirError
from gir.io import storage
from gir.io.storage import SMALL, Span, Stored
from gir.ir.tensor import Tensor

_OFFSET, _BACK_OFFSET, _VTABLE_HEAD = struct.Struct("<I"), struct.Struct("<i"), struct.Struct("<HH")
_MAX_SHARING = 8  # Offsets may lead to one place again and again, so that a small file would take for ever.
_SCALAR = Form.SCALAR


class Plan(NamedTuple):
    """Where the fields are in the tables that share a vtable."""

    packing: struct.Struct
    fields: list[tuple[Field, int, int]]  # Each with its place and, for a union, that of its member's code.
    unknown: list[tuple[int, int, int]]  # Slots that are newer than the schema, each with its place and its room.


def damaged(what: str) -> GirError:
    return GirError(f"it is a TFLite file that is damaged or cut short: {what}")


class Reader:
    def __init__(self, data: Stored) -> None:
        self._span = data if isinstance(data, Span) else Span(data, 0, len(data))
        self.view = storage.view(data)
        self.extent = 0  # Where the last thing that was read ends.
        self.newer: set[str | int] = set()  # The tables that have fields which the schema lacks.
        self._room = _MAX_SHARING * len(data)
        self._plans: dict[tuple[str | int, int], Plan] = {}

    def model(self) -> Table:
        try:
            return self.table("Model", self.follow(0))
        except struct.error:
            raise damaged("an offset leads outside it") from None

    def follow(self, at: int) -> int:
        return at + int(_OFFSET.unpack_from(self.view, at)[0])

    def table(self, name: str | int, at: int) -> Table:
        packing, fields, unknown = self.plan(name, at)
        self._spend(at, packing.size)
        table = {}
        for (field, place, code_place), value in zip(fields, packing.unpack_from(self.view, at), strict=True):
            if field.form is _SCALAR:
                table[field.name] = field.enumeration.members.get(value, value) if field.enumeration else value
            elif field.form is not Form.UNION:
                table[field.name] = self.pointee(field, at + place + value)
            elif member := self.member(field, at, code_place):
                table[field.name] = member, self.table(member, at + place + value)
        if unknown:
            self.newer.add(name)
            table[UNKNOWN] = tuple(self._unknown(slot, at + place, room) for slot, place, room in unknown)
        return table

    def member(self, union: Field, at: int, code_place: int) -> str | int:
        """The name of the table that a union holds, or 0."""
        assert union.enumeration
        code: int = code_place and struct.unpack_from("B", self.view, at + code_place)[0]
        return code and union.enumeration.members.get(code, code)

    def pointee(self, field: Field, at: int) -> Any:
        form = field.form
        if form is Form.TABLE:
            return self.table(field.item, at)
        (count,), at = _OFFSET.unpack_from(self.view, at), at + 4
        if form is Form.BYTES:
            data = self.range(at, count)
            return data if field.name == "data" else storage.read(data)
        if form is Form.NUMBERS:
            dtype = dtypes.named(field.item)
            return Tensor(dtype, (count,), self.range(at, dtype.nbytes(count)))
        self._spend(at, count if form is Form.STRING else 4 * count)
        if form is Form.STRING:
            return str(self.view[at : at + count], errors="surrogateescape")
        if form is Form.INTS:
            return struct.unpack_from(f"<{count}i", self.view, at)
        return tuple([self.table(field.item, self.follow(place)) for place in range(at, at + 4 * count, 4)])

    def range(self, at: int, size: int) -> Stored:
        if size < SMALL:
            self._spend(at, size)
            return bytes(self.view[at : at + size])
        self._spend(at + size, 0)
        return self._span.slice(at, at + size)

    def rest(self) -> Stored:
        """What follows all that has been read."""
        return self._span.slice(self.extent, len(self._span))

    def _spend(self, at: int, size: int) -> None:
        self._room -= size
        if at + size > self.extent:
            self.extent = at + size
            if self.extent > self._span.size:
                raise damaged("a part of it lies beyond its end")
        if self._room < 0:
            raise damaged("its parts overlap")

    def plan(self, name: str | int, at: int) -> Plan:
        key = name, at - _BACK_OFFSET.unpack_from(self.view, at)[0]
        if (plan := self._plans.get(key)) is None:
            plan = self._plans[key] = self._plan(*key)
        return plan

    def _plan(self, name: str | int, vtable: int) -> Plan:
        length, size = _VTABLE_HEAD.unpack_from(self.view, vtable) if vtable >= 0 else (0, 0)
        if length < 4:
            raise damaged(f"a {name} has no list of fields")
        self._spend(vtable, length)
        places = struct.unpack_from(f"<{length // 2 - 2}H", self.view, vtable + 4)
        slots, known = schema.layout(name)
        present = (field for field in known.values() if field.slot < len(places) and places[field.slot])
        fields, codes, end = [], "<4x", 4
        for field in sorted(present, key=lambda field: places[field.slot]):
            place = places[field.slot]
            if place < end:
                raise damaged(f"the fields of a {name} overlap")
            codes, end = f"{codes}{place - end}x{field.code}", place + struct.calcsize(field.code)
            fields.append((field, place, places[field.slot - 1] if field.form is Form.UNION else 0))
        ends = dict(pairwise(sorted({*places, max(size, max(places, default=0) + 1)})))
        unknown = [(slot, place, ends[place] - place) for slot, place in enumerate(places) if place and slot >= slots]
        return Plan(struct.Struct(codes), fields, unknown)

    def _unknown(self, slot: int, at: int, room: int) -> tuple[int, bytes, bool]:
        """A field is no wider than its room or its alignment. Whatever more is taken here is padding."""
        width = next(width for width in (8, 4, 2, 1) if width <= room and at % width == 0)
        data = storage.read(self.range(at, width))
        offset = int.from_bytes(data[:4], "little")
        return slot, data, width >= 4 and offset % 4 == 0 and 0 < offset < len(self._span) - at
