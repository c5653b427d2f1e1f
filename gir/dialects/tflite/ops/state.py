"""Variables and tables."""

from __future__ import annotations

from typing import Any

import numpy as np

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.tflite.dialect import tflite
from gir.dialects.tflite.format import tensors
from gir.dialects.tflite.format.operators import VARIABLE
from gir.dialects.tflite.format.tensors import INPUT_LEVELS, OUTPUT_DTYPES, OUTPUT_LEVELS
from gir.dialects.tflite.ops.sources import result_dtype
from gir.dialects.tflite.state import resource_of
from gir.errors import known, require
from gir.ir.node import Value
from gir.ir.types import Type
from gir.ops.cells import ResetState
from gir.ops.state import ReadVariable, Variable, WriteVariable
from gir.ops.tables import FillTable, FixedTable, Lookup, Relabel, TableSize, as_stored
from gir.rewrite.builder import Builder
from gir.rewrite.edit import Edit

tflite.reads(FillTable, "HASHTABLE_IMPORT")
tflite.reads(TableSize(is_vector=True), "HASHTABLE_SIZE")


@tflite.views(f"gir::{VARIABLE}")
def _state(n: Reading) -> View:
    node = n.node
    if node.inputs:
        require(node.op_type == "DEQUANTIZE" and n[0].dtype.is_float, "it writes a variable tensor")
        require(not n[0].array().any(), "its state does not start as zeros")
    is_private = len(node.output.uses) == 1 and not node.pins and node.graph is node.graph.model.graph
    never_changes = not node.pins and all(reader.op_type == "SELECT_V2" for reader in node.output.consumers)
    require(is_private or never_changes, "it is state that several operators or the trips of a loop share")
    kind = tensors.declared_type({**n[tensors.NOTED][0], "shape_signature": ()})
    known(kind.static_shape, "the shape of the state")
    levels = tensors.levels_at(node, OUTPUT_LEVELS, 0)
    has_zero = levels is not None and levels.zero.size and kind.dtype is dtypes.int8
    return (ResetState(kind, int(levels.zero.numpy()[0]) if levels and has_zero else 0),)


@tflite.views("VAR_HANDLE")
def _handle(n: Reading) -> View:
    n.ignore("container", "shared_name")
    users = n.node.output.consumers
    reads = [node.output for node in users if node.op_type == "READ_VARIABLE" and node.outputs]
    writes = [value for node in users if node.op_type == "ASSIGN_VARIABLE" for value in node.inputs[1:] if value]
    declared = set(map(tflite.noted_types(n.node.graph), reads or writes))
    return (Variable(declared.pop() if len(declared) == 1 else Type(), shared_as=str(resource_of(n.node))),)


@tflite.views("READ_VARIABLE", "ASSIGN_VARIABLE")
def _access(n: Reading) -> View:
    n.ignore(INPUT_LEVELS, OUTPUT_LEVELS)  # Bytes are copied as they are.
    return ReadVariable(result_dtype(n)) if n.node.outputs else WriteVariable(), *n.inputs


@tflite.views("HASHTABLE")
def _table(n: Reading) -> View:
    n.ignore("table_id")
    return (FixedTable(n["key_dtype"], n["value_dtype"], resource_of(n.node)),)


@tflite.views("HASHTABLE_FIND")
def _find(n: Reading) -> View:
    default = n[2] if n[2].tensor is None or n[2].shape == () else n.literal(n[2].array().flat[:1].reshape(()))
    return Lookup(), n[0], n[1], default


@tflite.emits(Relabel)
def _emit_relabel(b: Builder, op: Relabel, x: Value) -> Value:
    require(b.lowering and op.keys and op.dtype is dtypes.int64, "TFLite's tables give positions")
    if x.dtype is not dtypes.string:
        return op.by_search(b, x)
    require(b.graph is b.model.graph, "its table would have to be filled inside a branch or a loop")
    assert isinstance(b, Edit)
    # Filling a table that is full does nothing, so it takes no CALL_ONCE.
    attrs: dict[str, Any] = {"key_dtype": x.dtype, "value_dtype": op.dtype, OUTPUT_DTYPES: (dtypes.resource,)}
    taken = [node.attrs.get("table_id", 0) for node in (*b.pending, *b.graph) if node.op_type == "HASHTABLE"]
    table = b.native("HASHTABLE", table_id=max(taken, default=0) + 1, **attrs)
    keys = b.constant(np.array([*map(as_stored, op.keys)], object), x.dtype)
    b.keep(b.native_node("HASHTABLE_IMPORT", [table, keys, b.constant(op.values, op.dtype)], {}))
    return b.native("HASHTABLE_FIND", table, x, b.constant(op.default, op.dtype))
