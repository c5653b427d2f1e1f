"""Protobuf's outer records, read and written without touching what they hold.

This is what lets weights stay in their file and untouched messages keep their bytes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from gir.errors import GirError
from gir.io import storage
from gir.io.storage import SMALL, Buffer, Piece, Span, Stored

VARINT, FIXED64, LENGTH, FIXED32 = 0, 1, 2, 5
_REMAP_AFTER = 8 << 20
_MAX_MESSAGE_BYTES = 2**31 - 1


class MalformedError(GirError):
    """The bytes are not a protobuf message."""


def read_varint(buffer: Buffer, position: int) -> tuple[int, int]:
    """Return the number and the position after it."""
    number = shift = 0
    for byte in bytes(buffer[position : position + 10]):
        number |= (byte & 0x7F) << shift
        position, shift = position + 1, shift + 7
        if byte < 0x80:
            return number, position
    raise MalformedError("a number runs past the end of its record")


def varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def header(number: int, size: int) -> bytes:
    tag = number << 3 | LENGTH
    return bytes((tag, size)) if tag | size < 0x80 else varint(tag) + varint(size)


def field(number: int, payload: Piece) -> Piece:
    head = header(number, len(payload))
    return head + payload if isinstance(payload, bytes) else storage.Rope([head, payload])


def records(message: Stored) -> Iterator[tuple[int, int, Stored]]:
    """Yield each record's field number, wire type and payload. Large payloads are not read."""
    buffer, size = storage.view(message), len(message)
    position = mapped_at = 0
    while position < size:
        tag = buffer[position]
        if tag < 0x80:
            position += 1
        else:
            tag, position = read_varint(buffer, position)
        wire_type = tag & 7
        if wire_type == LENGTH:
            if position < size and (length := buffer[position]) < 0x80:
                position += 1
            else:
                length, position = read_varint(buffer, position)
            end = position + length
        elif wire_type == VARINT:
            end = read_varint(buffer, position)[1]
        elif wire_type in (FIXED64, FIXED32):
            end = position + (8 if wire_type == FIXED64 else 4)
        else:
            raise MalformedError("it is not a protobuf message")
        if end > size or tag < 8:
            raise MalformedError("it is cut short or damaged")
        if end - position < SMALL:
            payload = buffer[position:end]
            yield tag >> 3, wire_type, payload.tobytes() if type(payload) is memoryview else payload
        elif isinstance(message, bytes):
            yield tag >> 3, wire_type, Span(message, position, end - position)
        else:
            yield tag >> 3, wire_type, message.slice(position, end)
        position = end
        if position - mapped_at > _REMAP_AFTER:
            # The kernel maps the neighbours of every page that we touch; a new mapping lets them go.
            buffer, mapped_at = storage.view(message), position


def record(number: int, wire_type: int, payload: Stored) -> Piece:
    if wire_type == LENGTH:
        return field(number, payload)
    return varint(number << 3 | wire_type) + storage.read(payload)


def parse(message_class: Any, data: Piece) -> Any:
    try:
        return message_class.FromString(data if type(data) is bytes else storage.read(data))
    except (_decode_error(), UnicodeDecodeError):
        raise MalformedError(f"it holds a damaged {message_class.DESCRIPTOR.name}") from None


def _decode_error() -> type[Exception]:
    from google.protobuf.message import DecodeError

    return DecodeError


def name_of(message: Stored) -> str:
    """The string in field 1, where both formats keep a name or a key."""
    name = next((payload for number, _, payload in records(message) if number == 1), b"")
    return storage.read(name).decode(errors="surrogateescape")


def split(message: Stored, apart: Collection[int]) -> tuple[bytes, defaultdict[int, list[Stored]]]:
    """Return the message without the given fields, and those fields' payloads."""
    rest: list[bytes] = []
    payloads: defaultdict[int, list[Stored]] = defaultdict(list)
    for number, wire_type, payload in records(message):
        if number in apart and wire_type == LENGTH:
            payloads[number].append(payload)
        else:
            rest.append(storage.read(record(number, wire_type, payload)))
    return b"".join(rest), payloads


def select(message: Stored | None, numbers: Collection[int]) -> list[Piece]:
    """The message's records of these fields."""
    return [record(*found) for found in records(message) if found[0] in numbers] if message else []


def keep_only(repeated: Any, keeps: Callable[[Any], object]) -> None:
    """Filter a repeated field of messages in place."""
    for index in reversed(range(len(repeated))):
        if not keeps(repeated[index]):
            del repeated[index]


class Shell:
    """A message whose `managed` fields the IR holds, with everything else exactly as it was read.

    Edit the other fields through `message`. Encoding keeps the order of records, and the bytes of each field that
    still has its value.
    """

    def __init__(self, message_class: Any, source: Stored = b"", managed: Collection[int] = ()) -> None:
        self._class = message_class
        self._managed = managed
        self._order: list[int] = []
        self._records: defaultdict[int, list[Piece]] = defaultdict(list)
        self.payloads: defaultdict[int, list[Stored]] = defaultdict(list)
        for number, wire_type, payload in records(source):
            self._order.append(number)
            if number not in managed:
                self._records[number].append(record(number, wire_type, payload))
            elif wire_type == LENGTH:
                self.payloads[number].append(payload)
            else:
                raise MalformedError(f"it holds a damaged {message_class.DESCRIPTOR.name}")

    def _parse(self) -> Any:
        return parse(self._class, storage.join(piece for pieces in self._records.values() for piece in pieces))

    @cached_property
    def message(self) -> Any:
        return self._parse()

    def copy(self) -> Shell:
        twin = Shell(self._class)
        vars(twin).update(vars(self))
        if "message" in vars(self):
            twin.message = self._class()
            twin.message.CopyFrom(self.message)
        return twin

    def encode(self, managed: Mapping[int, Sequence[Piece]]) -> Piece:
        """Encode the message with these payloads; a managed field that is not given keeps those it had."""
        fields: dict[int, list[Piece]] = dict(self._records)
        if "message" in vars(self) and self.message != (original := self._parse()):
            before, after = _by_field(original), _by_field(self.message)
            fields = {n: self._records[n] if before.get(n) == pieces else pieces for n, pieces in after.items()}
        for number in self._managed:
            fields[number] = [field(number, payload) for payload in managed.get(number, self.payloads.get(number, ()))]
        return storage.join(_in_order(self._order, fields))


def _by_field(message: Any) -> dict[int, list[Piece]]:
    fields = defaultdict(list)
    for number, wire_type, payload in records(message.SerializeToString(deterministic=True)):
        fields[number].append(storage.read(record(number, wire_type, payload)))
    return {number: list(pieces) for number, pieces in fields.items()}


def _in_order(order: list[int], fields: dict[int, list[Piece]]) -> Iterable[Piece]:
    """Fill each field's old places. Surplus records follow its last place; new fields go where their number says."""
    runs = [(number, len(list(run))) for number, run in groupby(order)]
    last_place = {number: place for place, (number, _) in enumerate(runs)}
    new = sorted(fields.keys() - last_place.keys(), reverse=True)
    remaining = {number: iter(pieces) for number, pieces in fields.items()}
    for place, (number, count) in enumerate(runs):
        while new and new[-1] < number:
            yield from fields[new.pop()]
        if number in remaining:
            yield from islice(remaining[number], None if place == last_place[number] else count)
    for number in reversed(new):
        yield from fields[number]


class Messages:
    """A format's message classes, by attribute, in a private pool so that gir works beside the framework itself."""

    def __init__(self, descriptors: Path, package: str) -> None:
        self._descriptors, self._package = descriptors, package

    @cached_property
    def pool(self) -> Any:
        from google.protobuf import descriptor_pool

        pool = descriptor_pool.DescriptorPool()
        for _, _, file in records(self._descriptors.read_bytes()):
            pool.AddSerializedFile(storage.read(file))
        return pool

    def shallow_node(self, record: Stored) -> tuple[Any, list[Stored]]:
        """A node's message, and its attributes as they are stored. Large ones are not read."""
        if type(record) is bytes:
            message = parse(self.ShallowNode, record)
            return message, message.attributes[:]
        number = self.ShallowNode.DESCRIPTOR.fields_by_name["attributes"].number
        rest, payloads = split(record, {number})
        return parse(self.ShallowNode, rest), payloads[number]

    def from_text(self, text: Stored, message: Any) -> bytes:
        """Fill the message from protobuf's text form, and return its binary form."""
        from gir.io import prototext

        prototext.parse(text, message, self.pool)
        return message.SerializeToString(deterministic=True)  # type: ignore[no-any-return]

    def finished(self, message: Piece, name: str, as_text: bool) -> Piece:
        """An encoded message of this name, as a file holds it."""
        if len(message) > _MAX_MESSAGE_BYTES:
            raise GirError(
                f"the model takes {len(message) / 2**30:.1f} GiB, and one {name} holds at most 2 GiB; "
                "save it as an ONNX file or a SavedModel, which keep weights in files of their own"
            )
        if not as_text:
            return message
        from gir.io import prototext

        parsed = parse(getattr(self, name), message)
        size = parsed.ByteSize()
        parsed.DiscardUnknownFields()
        if parsed.ByteSize() != size:
            raise GirError("the model has fields that are newer than gir, which text cannot hold; save it as binary")
        return prototext.printed(parsed, self.pool)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        from google.protobuf import message_factory

        package = "gir" if name == "ShallowNode" else self._package
        found = message_factory.GetMessageClass(self.pool.FindMessageTypeByName(f"{package}.{name}"))
        setattr(self, name, found)
        return found
