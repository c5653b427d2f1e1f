"""Inputs, constants and identities."""

from __future__ import annotations

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.tflite.dialect import tflite
from gir.dialects.tflite.format import tensors
from gir.dialects.tflite.format.operators import CONSTANT, IDENTITY, PACKED, UNWRITTEN
from gir.dialects.tflite.format.tensors import OUTPUT_DTYPES
from gir.errors import Decline, require
from gir.io import storage
from gir.ir.tensor import Tensor
from gir.ops.layers import PackedWeights, Unpacked
from gir.ops.sources import Constant, Identity, Input, StopGradient

tflite.maps(Identity, IDENTITY)
tflite.emits(StopGradient)(lambda b, op, x: b.native(IDENTITY, x))
tflite.reads(Unpacked, "DENSIFY")


def result_dtype(n: Reading, position: int = 0, otherwise: dtypes.DType = dtypes.unknown) -> dtypes.DType:
    """A kernel goes by the type of its output tensor, whatever its options say."""
    dtype: dtypes.DType = tensors.entry(n.node, OUTPUT_DTYPES, position, otherwise)
    require(dtype is not dtypes.unknown, "the element type of its result is not stated")
    return dtype


@tflite.views("gir::Input")
def _input(n: Reading) -> View:
    n.ignore("data")
    graph, kind = n.node.graph, n["type"]
    return (Input(kind.with_shape(None) if graph.stale_notes and graph is not graph.model.graph else kind),)


@tflite.views(f"gir::{CONSTANT}")
def _constant(n: Reading) -> View:
    require(isinstance(n["value"], Tensor), "its value is not a tensor")
    return (Constant(n["value"]),)


@tflite.views(f"gir::{PACKED}")
def _packed(n: Reading) -> View:
    table, stored = n[tensors.NOTED][0], n.get("data")
    require(not table.get("external_buffer"), "its values are in another file")
    require(not n.inputs, "it is quantized in blocks")
    data, dtype = storage.read(stored.payload()) if stored else b"", tensors.dtype_of(table)
    require(dtype.is_float or dtype.is_integer, "its bytes do not fit its type")
    shape = table.get("shape", ())
    if "sparsity" in table:
        tensor = tensors.sparse_values(table, data)
    else:
        tensor = Tensor(dtype, shape, data[: Tensor(dtype, shape, b"").nbytes])  # The runtime allows spare bytes.
    require(not tensor.problem, tensor.problem)
    return (PackedWeights(tensor),)


@tflite.views(f"gir::{UNWRITTEN}")
def _unwritten(n: Reading) -> View:
    raise Decline("the file has no values for it")
