"""What a file says of a tensor: its type, its quantization, and its values."""

from __future__ import annotations

import struct
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from gir import dtypes
from gir.dialects.tflite.format.schema import Table
from gir.dtypes import DType
from gir.errors import GirError
from gir.io import storage
from gir.io.storage import Piece, Stored
from gir.ir.literals import HANDLE_KINDS
from gir.ir.node import Node
from gir.ir.tensor import Array, Tensor
from gir.ir.types import Kind, Type
from gir.ops.quantized import Levels

# Attributes with an entry for each input or output, which is `Levels` or empty. A file keeps these with its tensors.
# Here each node has its own copy, so that values are plain integers, which a pass may merge or move like any others.
INPUT_LEVELS, OUTPUT_LEVELS = "input_quantization", "output_quantization"
OUTPUT_DTYPES = "output_dtypes"
NOTED = "_tensors"  # For each output, the rest of its table.

BLOCK_OPERANDS = ("scales", "zero_points")
_NOTHING = Tensor(dtypes.float32, (0,), b"")
_LEVEL_FIELDS = ("scale", "zero_point", "quantized_dimension")


def entry(node: Node, attr: str, position: int, otherwise: Any = None) -> Any:
    """From an attribute that has an entry for each input or output."""
    entries = node.attrs.get(attr, ())
    return (entries[position] if position < len(entries) else None) or otherwise


def levels_at(node: Node, attr: str, position: int) -> Levels | None:
    levels = entry(node, attr, position)
    return levels if levels is None or type(levels) is Levels else Levels(*levels)


def dtype_of(table: Table) -> DType:
    dtype = table.get("type", dtypes.float32)
    return dtype if isinstance(dtype, DType) else dtypes.unknown


def plain_type(dtype: DType) -> Type:
    return Type(dtype, None, HANDLE_KINDS.get(dtype, Kind.TENSOR))


def declared_type(table: Table, empty_is_scalar: bool = True) -> Type:
    """An empty shape may also stand for any rank, unless the table has `has_rank`."""
    shape, signature = table.get("shape", ()), table.get("shape_signature")
    shape = signature if signature and len(signature) == len(shape) else shape
    dtype = dtype_of(table)
    is_known = shape or empty_is_scalar or table.get("has_rank")
    return Type(dtype, list(shape) if is_known else None, HANDLE_KINDS.get(dtype, Kind.TENSOR))


def shape_fields(kind: Type, earlier: tuple[int, ...] = ()) -> Table:
    """`shape` holds what a free size is until the caller resizes it."""
    if kind.shape is None:
        return {"shape": earlier, "has_rank": False}
    signature = tuple(size if isinstance(size, int) else -1 for size in kind.shape)
    first = earlier if len(earlier) == len(signature) else (1,) * len(signature)
    shape = tuple(size if size >= 0 else start for size, start in zip(signature, first, strict=True))
    return {"shape": shape, "has_rank": True} | ({"shape_signature": signature} if -1 in signature else {})


def take_levels(table: Table) -> Levels | None:
    """Move the quantization out of an integer tensor's table. Many tables have one that says nothing."""
    quantization = table.get("quantization")
    if not quantization or not dtype_of(table).is_integer:
        return None
    scale = quantization.get("scale", _NOTHING)
    if not scale.size or scale.payload() == bytes(4):
        return Levels(_NOTHING, _NOTHING) if "details" in quantization else None
    table["quantization"] = {key: value for key, value in quantization.items() if key not in _LEVEL_FIELDS}
    return Levels(scale, quantization.get("zero_point", _NOTHING), quantization.get("quantized_dimension", 0))


def put_levels(table: Table, levels: Levels) -> None:
    if levels.scale.size:
        fields = dict(zip(_LEVEL_FIELDS, levels, strict=True))
        if levels.zero.dtype.is_float:  # The file had none.
            del fields["zero_point"]
        table["quantization"] = table.get("quantization", {}) | fields


def block_details(table: Table) -> Table | None:
    """Its quantization, if that has the indices of other tensors."""
    kind, details = table.get("quantization", {}).get("details", ("", None))
    return details if kind in ("BlockwiseQuantization", "MultiAxisQuantization") else None


def plain_values(table: Table, data: Stored) -> Tensor | None:
    """The values of a constant, if they say all that its bytes do."""
    dtype, shape = dtype_of(table), table.get("shape", ())
    is_special = table.get("is_variable") or table.get("external_buffer") or "details" in table.get("quantization", ())
    if is_special or "sparsity" in table or dtype in (dtypes.unknown, *HANDLE_KINDS):
        return None
    if dtype is dtypes.string:
        return _strings(shape, storage.read(data))
    tensor = Tensor(dtype, shape, data)
    return None if tensor.problem else tensor


def _strings(shape: tuple[int, ...], data: bytes) -> Tensor | None:
    """Their count, where each begins and the last ends, and then their bytes."""
    try:
        bounds = struct.unpack_from(f"<{int.from_bytes(data[:4], 'little') + 1}i", data, 4)
        if sorted(bounds) != list(bounds) or min(shape, default=0) < 0:
            return None
        items = np.array([data[start:end] for start, end in pairwise(bounds)], object).reshape(shape)
    except (struct.error, ValueError):
        return None
    tensor = Tensor.owning(items, dtypes.string)
    return tensor if payload(tensor) == data else None


def payload(tensor: Tensor) -> Piece:
    if tensor.dtype is not dtypes.string:
        return tensor.payload()
    items = list(tensor.numpy().flat)
    bounds = accumulate(map(len, items), initial=4 * (len(items) + 2))
    return struct.pack(f"<{len(items) + 2}i", len(items), *bounds) + b"".join(items)


def sparse_values(table: Table, data: Stored) -> Tensor:
    """All the values of a tensor whose buffer holds only some."""
    dtype, shape = dtype_of(table), table.get("shape", ())
    stored = Tensor(dtype, (len(data) * 8 // dtype.bits,), data)
    return Tensor(dtype, shape, partial(_densified, stored, shape, table["sparsity"]))


def _densified(stored: Tensor, shape: tuple[int, ...], sparsity: Table) -> Array:
    """Each level of the traversal is dense or has compressed rows. Those after the tensor's own axes are in blocks."""
    try:
        columns: list[Array] = []  # For each level, every stored value's index there.
        for level in sparsity["dim_metadata"]:
            count = len(columns[0]) if columns else 1
            if level.get("format"):
                repeats = np.diff(_indices(level["array_segments"]))
                own = _indices(level["array_indices"])
            else:
                repeats = level["dense_size"]
                if count * repeats > np.prod(shape, dtype=float):
                    raise ValueError("a level is larger than the tensor")
                own = np.tile(np.arange(repeats), count)
            columns = [*(column.repeat(repeats) for column in columns), own]
        order, rank = sparsity["traversal_order"], len(shape)
        index = [columns[order.index(axis)] for axis in range(rank)]
        for level in range(rank, len(order)):
            axis = sparsity["block_map"][order[level] - rank]
            index[axis] = index[axis] * sparsity["dim_metadata"][level]["dense_size"] + columns[level]
        dense = np.zeros(shape, stored.dtype.numpy)
        dense[tuple(index)] = stored.numpy()[: len(columns[0])]
    except (LookupError, ValueError) as error:
        raise GirError(f"the index of a sparse tensor is damaged: {error}") from None
    return dense


def _indices(union: tuple[str, Table]) -> Array:
    values = union[1]["values"]
    if isinstance(values, Tensor | tuple):
        return np.array(values.numpy() if isinstance(values, Tensor) else values, np.int64)
    return np.frombuffer(storage.view(values), np.uint8).astype(np.int64)
