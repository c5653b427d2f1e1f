"""TensorFlow's messages, and its element types, shapes, tensors and attribute values to and from them."""

from __future__ import annotations

import math
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from gir import dtypes, sizes
from gir.dtypes import DType
from gir.errors import GirError
from gir.io import storage, wire
from gir.io.storage import Piece, Stored
from gir.ir.attributes import FunctionRef, Parameter, ReferenceDType, ShapeAttr, Undecoded
from gir.ir.tensor import Array, Tensor
from gir.ir.types import Kind, Shape, Type

messages = wire.Messages(Path(__file__).with_name("messages.binpb"), "tensorflow")

PRODUCER = 1205  # The GraphDef version that new models claim: TensorFlow 2.10's.

_DTYPE_NAMES = """unknown float32 float64 int32 uint8 int16 int8 string complex64 int64 bool qint8 quint8 qint32
    bfloat16 qint16 quint16 uint16 complex128 float16 resource variant uint32 uint64 float8_e5m2 float8_e4m3fn
    float8_e4m3fnuz float8_e4m3b11fnuz float8_e5m2fnuz int4 uint4 int2 uint2 float4_e2m1fn"""
DTYPES = dict(enumerate(map(dtypes.named, _DTYPE_NAMES.split())))
DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}
_REFERENCE_OFFSET = 100

_VALUE_FIELDS = {
    dtypes.float32: "float_val",
    dtypes.float64: "double_val",
    dtypes.float16: "half_val",
    dtypes.bfloat16: "half_val",
    dtypes.int64: "int64_val",
    dtypes.uint32: "uint32_val",
    dtypes.uint64: "uint64_val",
    dtypes.bool_: "bool_val",
    dtypes.string: "string_val",
    dtypes.complex64: "scomplex_val",
    dtypes.complex128: "dcomplex_val",
}
_ENTRY_VALUE, _ATTR_TENSOR, _TENSOR_CONTENT = 2, 8, 4


def port_type(dtype: DType | ReferenceDType | Any, shape: Shape | None = None) -> Type:
    if isinstance(dtype, ReferenceDType):
        return Type(dtype.dtype, shape, Kind.REFERENCE)
    if not isinstance(dtype, DType):
        return Type(dtypes.unknown, shape)
    kind = Kind.RESOURCE if dtype is dtypes.resource else Kind.VARIANT if dtype is dtypes.variant else Kind.TENSOR
    return Type(dtype, shape, kind)


def decode_dtype(code: int) -> DType | ReferenceDType:
    if code > _REFERENCE_OFFSET:
        return ReferenceDType(DTYPES.get(code - _REFERENCE_OFFSET, dtypes.unknown))
    return DTYPES.get(code, dtypes.unknown)


def encode_dtype(dtype: DType | ReferenceDType) -> int:
    if isinstance(dtype, ReferenceDType):
        return encode_dtype(dtype.dtype) + _REFERENCE_OFFSET
    if dtype not in DTYPE_CODES:
        raise GirError(f"TensorFlow has no element type {dtype}")
    return DTYPE_CODES[dtype]


def decode_shape(message: Any) -> ShapeAttr:
    return ShapeAttr(None if message.unknown_rank else tuple([dim.size for dim in message.dim]))


def encode_shape(shape: ShapeAttr) -> Any:
    if shape.dims is None:
        return messages.TensorShapeProto(unknown_rank=True)
    return messages.TensorShapeProto(dim=[{"size": size} for size in shape.dims])


def symbolic_shape(shape: ShapeAttr) -> Shape | None:
    return None if shape.dims is None else tuple(size if size >= 0 else sizes.unknown() for size in shape.dims)


def shape_attr(shape: Shape | None) -> ShapeAttr:
    return ShapeAttr(None if shape is None else tuple(dim if isinstance(dim, int) else -1 for dim in shape))


def decode_tensor(data: Stored) -> Tensor:
    content: Stored
    if isinstance(data, bytes):
        message = wire.parse(messages.TensorProto, data)
        content = message.tensor_content
    else:
        rest, payloads = wire.split(data, {_TENSOR_CONTENT})
        message, content = wire.parse(messages.TensorProto, rest), (payloads[_TENSOR_CONTENT] or [b""])[-1]
    dtype = DTYPES.get(message.dtype, dtypes.unknown)
    shape = tuple([dim.size for dim in message.tensor_shape.dim])
    opaque = dtype in (dtypes.resource, dtypes.variant, dtypes.unknown) or (dtype.bits < 8 and not dtype.is_integer)
    if opaque or (dtype is dtypes.string and content) or message.float8_val:
        return Tensor.unreadable(dtype, shape, f"gir does not read this encoding of {dtype}")
    if content:
        return tensor_of_content(dtype, shape, content)
    return Tensor(dtype, shape, partial(_listed_values, message, dtype, math.prod(shape)), stored_bytes=len(data))


def tensor_of_content(dtype: DType, shape: tuple[int, ...], content: Stored) -> Tensor:
    """TensorFlow gives a whole byte to an element of fewer bits."""
    if dtype.bits >= 8:
        return Tensor(dtype, shape, content)
    spread = Tensor(dtypes.uint8, shape, content)
    if spread.problem:
        return Tensor.unreadable(dtype, shape, spread.problem)
    return Tensor(dtype, shape, lambda: (spread.numpy() & (1 << dtype.bits) - 1).view(dtype.numpy))


def content_of(tensor: Tensor) -> Piece:
    if tensor.dtype.bits >= 8:
        return tensor.payload()
    return storage.Deferred(tensor.size, lambda: tensor.numpy().tobytes())


def _listed_values(message: Any, dtype: DType, count: int) -> Array:
    """Values given as a list. A short list repeats its last one; an empty list means zeros."""
    field = _VALUE_FIELDS.get(dtype, "int_val")
    listed = list(getattr(message, field))
    if field == "half_val":
        values = np.array(listed, np.int64).astype(np.uint16).view(dtype.numpy)
    elif dtype.is_complex:
        values = np.array(listed[: len(listed) // 2 * 2], f"float{dtype.bits // 2}").view(dtype.numpy)
    else:
        values = np.array(listed, np.int64 if field == "int_val" else dtype.numpy).astype(dtype.numpy, copy=False)
    if len(values) >= count:
        return values[:count]
    filled = np.empty(count, dtype.numpy)
    filled[:] = values[-1] if len(values) else b"" if dtype is dtypes.string else 0
    filled[: len(values)] = values
    return filled


@lru_cache(maxsize=1024)
def _tensor_head(dtype: DType, shape: tuple[int, ...]) -> bytes:
    message = messages.TensorProto(dtype=encode_dtype(dtype), tensor_shape=encode_shape(ShapeAttr(shape)))
    return message.SerializeToString()  # type: ignore[no-any-return]


def encode_tensor(tensor: Tensor) -> Piece:
    head, message = _tensor_head(tensor.dtype, tuple(tensor.shape)), messages.TensorProto()
    if tensor.dtype is dtypes.string:
        message.string_val.extend(tensor.numpy().flat)
    elif tensor.dtype in (dtypes.float32, dtypes.int32, dtypes.int64, dtypes.bool_) and _is_one_value(tensor):
        getattr(message, _VALUE_FIELDS.get(tensor.dtype, "int_val")).append(tensor.numpy().flat[0].item())
    elif tensor.size:
        return storage.join([head, wire.field(_TENSOR_CONTENT, content_of(tensor))])
    return head + message.SerializeToString()  # type: ignore[no-any-return]


def _is_one_value(tensor: Tensor) -> bool:
    """Whether it is a scalar, or was stored as a repeated value; either is written as one."""
    if tensor.size == 1 or tensor.stored_bytes * 2 > tensor.nbytes:
        return tensor.size == 1
    bits = tensor.numpy().reshape(-1).view(f"uint{tensor.dtype.bits}")
    return tensor.size > 0 and bool((bits == bits[0]).all())


def decode_attr_entry(entry: Stored) -> tuple[str, Any]:
    """One entry of an `attr` map."""
    name = b""
    data: Stored = b""
    for number, _, payload in wire.records(entry):
        if number == _ENTRY_VALUE:
            data = payload
        elif number == 1:
            name = storage.read(payload)
    return name.decode(errors="surrogateescape"), decode_attr(data)


def decode_attr(data: Stored) -> Any:
    match list(wire.records(data)):
        case [(number, wire.LENGTH, payload)] if number == _ATTR_TENSOR:
            return decode_tensor(payload)
    return attr_from_message(wire.parse(messages.AttrValue, data))


def attr_from_message(message: Any) -> Any:
    field = message.WhichOneof("value")
    if field == "list":
        filled = message.list.ListFields()
        if len(filled) <= 1:
            return tuple([_decode_item(described.name, item) for described, items in filled for item in items])
    elif field is not None:
        return _decode_item(field, getattr(message, field))
    return Undecoded(message.SerializeToString(deterministic=True))


def _decode_item(field: str, item: Any) -> Any:
    match field:
        case "s":
            return item.decode(errors="surrogateescape")
        case "type":
            return decode_dtype(item)
        case "shape":
            return decode_shape(item)
        case "tensor":
            return decode_tensor(item.SerializeToString())
        case "func":
            return FunctionRef(item.name, {name: attr_from_message(item.attr[name]) for name in sorted(item.attr)})
        case "placeholder":
            return Parameter(item)
    return item


def encode_attr_entry(name: str, value: Any) -> Piece:
    return storage.join([wire.field(1, name.encode()), wire.field(_ENTRY_VALUE, encode_attr(value))])


def encode_attr(value: Any) -> Piece:
    if isinstance(value, Tensor):
        return wire.field(_ATTR_TENSOR, encode_tensor(value))
    if isinstance(value, Undecoded):
        return value.data
    if type(value) in (tuple, list):
        items = [_encode_item(item) for item in value]
        fields = {"list": {items[0][0]: [item for _, item in items]} if items else {}}
    else:
        fields = dict([_encode_item(value)])
    return messages.AttrValue(**fields).SerializeToString(deterministic=True)  # type: ignore[no-any-return]


def _encode_item(item: Any) -> tuple[str, Any]:
    match item:
        case bool() | int() | float():
            return "b" if isinstance(item, bool) else "i" if isinstance(item, int) else "f", item
        case str() | bytes():
            return "s", item if isinstance(item, bytes) else item.encode(errors="surrogateescape")
        case DType() | ReferenceDType():
            return "type", encode_dtype(item)
        case ShapeAttr():
            return "shape", encode_shape(item)
        case Tensor():
            return "tensor", wire.parse(messages.TensorProto, encode_tensor(item))
        case FunctionRef():
            attrs = {name: wire.parse(messages.AttrValue, encode_attr(value)) for name, value in item.attrs.items()}
            return "func", messages.NameAttrList(name=item.name, attr=attrs)
        case Parameter():
            return "placeholder", item.name
    raise GirError(f"a TensorFlow attribute cannot hold {item!r}")
