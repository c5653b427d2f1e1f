"""An operator on quantized tensors is the same operator on real numbers, inside a `Quantized`.

So views and emitters are written for real numbers only. They are given stand-ins for the quantized operands.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gir import dtypes
from gir.dialects.base import View
from gir.dialects.tflite.format.functions import COMPOSITE
from gir.dialects.tflite.format.operators import IGNORE_LEVELS, PASS_BYTES
from gir.dialects.tflite.format.tensors import INPUT_LEVELS, OUTPUT_DTYPES, OUTPUT_LEVELS, entry, levels_at
from gir.errors import require
from gir.ir import inference
from gir.ir.attributes import comparable
from gir.ir.node import INPUT, STRUCTURAL, Node, Value
from gir.ir.types import Type
from gir.ops.quantized import Levels, Quantized

# Their kernels work on the stored integers, and do not look at the scales.
_ON_INTEGERS = PASS_BYTES | {"CAST", "DENSIFY", "DYNAMIC_UPDATE_SLICE", "FILL", "PACK", "SELECT", "SELECT_V2", "SPLIT"}
_REARRANGE = ("RESHAPE", "TRANSPOSE", "SQUEEZE", "EXPAND_DIMS")
_SEEN_BY_THE_VIEW = IGNORE_LEVELS | {COMPOSITE, "QUANTIZE", "DEQUANTIZE", "READ_VARIABLE", "ASSIGN_VARIABLE"}


def view(node: Node, view_plain: Callable[[Node], View]) -> View:
    if node.domain == STRUCTURAL or node.op_type in _SEEN_BY_THE_VIEW:
        return view_plain(node)
    twin = node.preview()
    twin.attrs = {name: value for name, value in node.attrs.items() if name not in (INPUT_LEVELS, OUTPUT_LEVELS)}
    twin.outputs = node.outputs
    if _only_rearranges(node):
        return view_plain(twin)
    # A GATHER may also dequantize what it picks.
    on_integers = node.op_type in _ON_INTEGERS and (OUTPUT_LEVELS in node.attrs or node.op_type != "GATHER")
    behind: dict[Value | None, tuple[Value, Levels]] = {}
    inputs = list(node.inputs)
    for position, value in enumerate(node.inputs):
        if (
            value is not None
            and not on_integers
            and (levels := checked(levels_at(node, INPUT_LEVELS, position), value))
        ):
            inputs[position] = real = stand_in(value)
            behind[real] = value, levels
    twin.inputs = inputs
    op, *operands = view_plain(twin)
    pairs = [behind.get(operand, (operand, None)) for operand in operands]
    results = tuple(checked(levels_at(node, OUTPUT_LEVELS, value.index)) for value in node.outputs)
    types = tuple(entry(node, OUTPUT_DTYPES, value.index, dtypes.unknown) for value in node.outputs)
    require(dtypes.unknown not in types, "the element type of its result is not stated")
    if behind and inputs[0] and inputs[0] not in behind and inputs[0].dtype.is_float:
        # A hybrid kernel takes unsigned weights for signed ones.
        require(all(value.dtype.is_signed for value, _ in behind.values()), "its data is float and its weights uint8")
    quantized = Quantized(op, tuple(levels for _, levels in pairs), results, types, on_integers)
    return quantized, *(value for value, _ in pairs)


def _only_rearranges(node: Node) -> bool:
    """Rules may treat it as plain, since whatever they put in its place is written with its input's quantization."""
    if node.op_type not in _REARRANGE or not node.inputs or node.inputs[0] is None or node.inputs[0].tensor is not None:
        return False
    given = levels_at(node, INPUT_LEVELS, 0)
    return (
        given is not None
        and given.scale.size == 1
        and comparable(given) == comparable(levels_at(node, OUTPUT_LEVELS, 0))
    )


def stand_in(value: Value) -> Value:
    """The real numbers that a quantized value stands for, of which nothing but the shape is known."""
    node = Node(INPUT, domain=STRUCTURAL)
    node.graph, node.inferred, node.output.label = value.node.graph, True, value.label
    inference.assume(node.output, Type(dtypes.float32, value.shape))
    return node.output


def checked(levels: Levels | None, value: Value | None = None) -> Levels | None:
    if levels is None:
        return None
    count = levels.scale.size
    require(count and levels.zero.size in (1, count), "a tensor is quantized in blocks, or lacks its zero points")
    require(np.isfinite(levels.scale.numpy()).all(), "a tensor's scale is not finite")
    if value is not None:
        require(value.dtype.is_integer, f"{value.name!r} is no longer quantized")
        if count > 1:
            axis = 0 if value.rank == 1 else levels.axis  # Old converters gave a bias the axis of its weights.
            require(0 <= axis < value.rank and value.dims[axis] == count, "a tensor has a wrong number of scales")
            return levels if axis == levels.axis else levels._replace(axis=axis)
    return levels
