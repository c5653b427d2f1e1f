"""The layout of TFLite's tables, from the data that `scripts/generate_tflite_schema.py` makes.

A table is held as a dict of the fields that are present. Members of enumerations are names, element types are `DType`s,
a union is a pair of its table's name and that table, and a vector is a tuple, bytes or a `Tensor`.
"""

from __future__ import annotations

import enum
import json
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from gir import dtypes
from gir.dtypes import DType

Table: TypeAlias = dict[str, Any]

IDENTIFIER = b"TFL3"
# The key for the fields that are newer than the schema. Each is its slot, its bytes, and whether it may be an offset.
UNKNOWN = "unknown_fields"

_DATA = json.loads((Path(__file__).parent / "schema.json").read_bytes())
_STRUCT_CODES = {"bool": "?", "float32": "f", "float64": "d"}
_STRUCT_CODES |= {f"int{8 << power}": code for power, code in enumerate("bhiq")}
_STRUCT_CODES |= {f"uint{8 << power}": code for power, code in enumerate("BHIQ")}


class Form(enum.Enum):
    SCALAR = enum.auto()
    STRING = enum.auto()
    BYTES = enum.auto()
    INTS = enum.auto()  # Of int32: shapes and indices.
    NUMBERS = enum.auto()  # Of any other type, which stay packed.
    TABLE = enum.auto()
    TABLES = enum.auto()
    UNION = enum.auto()


class Enumeration:
    """A code that is newer than the schema stands for itself."""

    def __init__(self, codes: dict[Any, int]) -> None:
        self.codes = codes
        self.members = {code: member for member, code in codes.items()}


class Field(NamedTuple):
    name: str
    slot: int
    form: Form
    item: str  # The type of a number, or the name of a table.
    code: str  # For `struct`, of what the table itself holds.
    default: Any
    enumeration: Enumeration | None


class Layout(NamedTuple):
    slots: int
    fields: dict[str, Field]


@cache
def enumeration(name: str) -> Enumeration:
    codes = _DATA["enums"][name]
    if name == "TensorType":
        codes = {dtypes.named(member.lower()): code for member, code in codes.items()}
    return Enumeration(codes)


@cache
def layout(table: str | int) -> Layout:
    """A table that is newer than the schema is known by its code, and has no fields."""
    entry = _DATA["tables"].get(table, {"slots": 0, "fields": {}})
    return Layout(entry["slots"], {name: _field(name, *facts) for name, facts in entry["fields"].items()})


def _field(name: str, slot: int, kind: str, default: Any, enumerated: str | None) -> Field:
    if kind in _STRUCT_CODES:
        members = enumeration(enumerated) if enumerated else None
        default = members.members[default] if members else bool(default) if kind == "bool" else default
        return Field(name, slot, Form.SCALAR, kind, _STRUCT_CODES[kind], default, members)
    item = kind.strip("[]|")
    if kind.startswith("|"):
        return Field(name, slot, Form.UNION, item, "I", None, enumeration(item))
    if kind.startswith("["):
        form = {"uint8": Form.BYTES, "int32": Form.INTS}.get(
            item, Form.NUMBERS if item in _STRUCT_CODES else Form.TABLES
        )
    else:
        form = Form.STRING if kind == "string" else Form.TABLE
    return Field(name, slot, form, item, "I", None, None)


def has_dtype(dtype: DType) -> bool:
    return dtype in enumeration("TensorType").codes


def text_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
