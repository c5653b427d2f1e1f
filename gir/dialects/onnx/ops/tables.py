"""Looking keys up, with the LabelEncoder of ONNX's machine-learning domain."""

from __future__ import annotations

from typing import Any

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.onnx.dialect import onnx
from gir.dtypes import DType
from gir.errors import require
from gir.ir.node import Value
from gir.ops import vectors
from gir.ops.tables import DecimalText, Relabel
from gir.rewrite.builder import Builder

_DOMAIN, _VERSION = "ai.onnx.ml", 2
_SUFFIXES = {dtypes.int64: "int64", dtypes.float32: "float", dtypes.string: "string"}


def _stored_as(dtype: DType) -> DType:
    stored = dtypes.int64 if dtype is dtypes.int32 else dtype
    require(stored in _SUFFIXES, f"LabelEncoder has no {dtype}")
    return stored


def _as_attr(item: Any) -> Any:
    return item.decode(errors="surrogateescape") if isinstance(item, bytes) else item


def _listed(n: Reading, part: str) -> tuple[DType, tuple[Any, ...]]:
    found = [(dtype, items) for dtype, suffix in _SUFFIXES.items() if (items := n.get(f"{part}_{suffix}s"))]
    require(len(found) == 1, f"its {part} are not one list")
    return found[0]


@onnx.views(f"{_DOMAIN}::LabelEncoder")
def _label_encoder(n: Reading) -> View:
    (_, keys), (dtype, values) = _listed(n, "keys"), _listed(n, "values")
    return Relabel(keys, values, n[f"default_{_SUFFIXES[dtype]}"], dtype), n[0]


@onnx.emits(Relabel)
def _emit_relabel(b: Builder, op: Relabel, x: Value) -> Value:
    require(op.keys, "its table is empty")
    key, value = _stored_as(x.dtype), _stored_as(op.dtype)
    attrs = {
        f"keys_{_SUFFIXES[key]}s": tuple(map(_as_attr, op.keys)),
        f"values_{_SUFFIXES[value]}s": tuple(map(_as_attr, op.values)),
        f"default_{_SUFFIXES[value]}": _as_attr(op.default),
    }
    b.model.opsets.setdefault(_DOMAIN, _VERSION)
    found = b.native_node("LabelEncoder", [vectors.cast(b, x, key)], attrs, domain=_DOMAIN).output
    return vectors.cast(b, found, op.dtype)


onnx.emits(DecimalText)(lambda b, op, x: b.native("Cast", x, to=dtypes.string))
