"""Integer arithmetic in TFLite: what LiteRT's kernels demand, and what each form costs under XNNPACK.

`tests/targets/test_tflite_integers.py` puts every row to the runtime.
"""

from __future__ import annotations

import math
from itertools import islice

from gir import dtypes
from gir.ir.node import Node
from gir.ir.traversal import reach
from gir.ops.padding import Pad
from gir.ops.quantized import Levels, Quantized
from gir.ops.reduction import ReduceMean
from gir.targets.devices import Profile
from gir.targets.integers import Form, Scheme, Work

_LAYERS = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "TRANSPOSE_CONV": 0, "FULLY_CONNECTED": 0}  # The weights' output axis.
_HYBRID = ("CONV_2D", "FULLY_CONNECTED")
# Their kernels take the integers of the result to have the scale of the data, and do not all check that.
_MOVING = """RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE SLICE STRIDED_SLICE GATHER TILE BROADCAST_TO PAD PADV2 MIRROR_PAD
    REVERSE_V2 SPLIT SPLIT_V UNPACK DEPTH_TO_SPACE SPACE_TO_DEPTH SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND"""
_JOINING = "CONCATENATION PACK MAXIMUM MINIMUM"
_CHOOSING = "MAX_POOL_2D AVERAGE_POOL_2D RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REDUCE_MAX REDUCE_MIN ARG_MAX ARG_MIN"
_KEEP_GRID = frozenset(f"{_MOVING} {_CHOOSING}".split())
_ONE_GRID = _KEEP_GRID | {*_JOINING.split()}
_FIXED_GRIDS = {"SOFTMAX": (1 / 256, -128), "LOGISTIC": (1 / 256, -128), "TANH": (1 / 128, 0)}
_RESCALING = "QUANTIZE ADD SUB MUL MEAN SUM RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 LEAKY_RELU PRELU HARD_SWISH GELU"
_ONLY_SIGNED = frozenset({"BATCH_MATMUL", "SQUARED_DIFFERENCE", "ELU", "EXP", "ABS"})
OP_TYPES = frozenset({*_LAYERS, *_ONE_GRID, *_FIXED_GRIDS, *_RESCALING.split(), *_ONLY_SIGNED})
# Beyond this ratio of the steps of the sums to those of the result, XNNPACK fails and the plain kernels overflow.
_MOST_GAIN = 128
_RANKS = {"SOFTMAX": 4, "MEAN": 4, "SUM": 4, "MUL": 4, "PRELU": 4, "SQUARED_DIFFERENCE": 4, "PAD": 4, "PADV2": 4}


def objection(op_type: str, op: Quantized, types: list[dtypes.DType], ranks: list[int]) -> str | None:
    """Why no kernel computes this, for operands of these element types and ranks."""
    given = [levels for levels in op.operands if levels]
    if op_type in _LAYERS and op.operands[0] is None:
        is_hybrid = op_type in _HYBRID and op.types == (dtypes.float32,) and types[1] is dtypes.int8
        return _weights_objection(op_type, given[0], types[1]) if is_hybrid else "LiteRT has no such hybrid kernel"
    narrow = {dtype for dtype, levels in zip(types, op.operands, strict=True) if levels and dtype is not dtypes.int32}
    results = [levels for levels in op.results if levels]
    kinds = narrow.union(dtype for dtype, levels in zip(op.types, op.results, strict=True) if levels)
    allowed = {dtypes.int8} if op_type in _ONLY_SIGNED else {dtypes.int8, dtypes.uint8}
    if op_type not in OP_TYPES or not kinds <= allowed or (len(kinds) > 1 and op_type != "QUANTIZE"):
        return f"LiteRT has no {op_type} for {' and '.join(sorted(map(str, kinds)))}"
    if op_type == "MEAN" and ranks[0] == 4 and op.op == ReduceMean((1, 2), True):
        return "LiteRT's plain kernel for the mean of an image truncates its zero point"
    if max(ranks) > _RANKS.get(op_type, math.inf):
        return f"LiteRT has no integer {op_type} for so many axes"
    if any(levels.scale.size > 1 for levels in (*(given[:1] if op_type in _LAYERS else given), *results)):
        return "LiteRT's kernels take one scale for all of the data"
    grids = [levels.grid for levels in (*given[: 1 if op_type in _LAYERS else None], *results)]
    if op_type in _ONE_GRID:
        return None if len(set(grids)) == 1 else f"LiteRT's {op_type} keeps the scale of its data"
    if op_type in _FIXED_GRIDS:
        scale, zero = _FIXED_GRIDS[op_type]
        is_fixed = grids[-1] == (scale, zero + 128 * (dtypes.uint8 in kinds))
        return None if is_fixed else f"LiteRT's {op_type} has a scale of its own"
    steps = [float(levels.scale.numpy().max()) for levels in given[:2]]
    step = math.prod(steps) if op_type in (*_LAYERS, "MUL", "BATCH_MATMUL") else max(steps)
    if step * (step if op_type == "SQUARED_DIFFERENCE" else 1) >= _MOST_GAIN * grids[-1][0]:
        return "the scale of its result is too fine for LiteRT"
    return _weights_objection(op_type, given[1], types[1]) if op_type in _LAYERS else None


def _weights_objection(op_type: str, levels: Levels, dtype: dtypes.DType) -> str | None:
    if dtype is dtypes.int8 and levels.zero.numpy().any():
        return "LiteRT's int8 weights have no zero point"
    if levels.scale.size > 1 and (dtype is dtypes.uint8 or levels.axis != _LAYERS[op_type]):
        return "LiteRT's weights have one scale, or are int8 with one for each output"
    return None


_SPEEDUP = 3.5
_BYTE_TIME = 2.7  # To read one byte of a weight.
_DEPTHWISE_SLOWDOWN = {Form.FLOAT: 4.0, Form.WEIGHTS: 4.0, Form.INTEGER: 3.0}
# XNNPACK has these in integers, and leaves the others to the plain kernels.
_DELEGATED = """ADD SUB MUL CONCATENATION MAX_POOL_2D MEAN SUM REDUCE_MAX REDUCE_MIN LOGISTIC TANH LEAKY_RELU ELU PAD
    TRANSPOSE SLICE STRIDED_SLICE RESIZE_BILINEAR DEPTH_TO_SPACE SPACE_TO_DEPTH"""
_DELEGATED_TIME, _PLAIN_TIME = 15, 400  # For each element.
_HEAD_NODES = 16
_FEWEST_WEIGHTS = 256  # For a DEQUANTIZE to take less room in the file than it saves.


def scheme(profile: Profile | None) -> Scheme:
    rates = profile and [profile.rate(dtype, matrix=True) for dtype in (dtypes.int8, dtypes.float32)]
    return LiteRT(rates[0] / rates[1] if rates else _SPEEDUP)


class LiteRT(Scheme):
    name = "LiteRT with XNNPACK"
    has_blocks = integer_bias = False  # A bias is rounded as its layer becomes an integer operator.
    has_operators = True
    node_time = 3e4
    crossing_time = 25

    def __init__(self, speedup: float, is_whole: bool = False) -> None:
        self.speedup, self.is_whole = speedup, is_whole

    def in_integers_alone(self) -> Scheme:
        return LiteRT(self.speedup, is_whole=True)

    def layer_times(self, work: Work) -> dict[Form, float]:
        if work.kind == "table":
            copying = self.node_time + work.rows * work.depth * self.element_time
            return {Form.FLOAT: copying, Form.WEIGHTS: 2 * copying}
        byte, integer = work.weights * _BYTE_TIME, work.flops / self.speedup
        if work.groups > 1 and work.depth == math.prod(work.kernel):
            times = {form: work.flops * slowdown for form, slowdown in _DEPTHWISE_SLOWDOWN.items()}
        else:
            times = dict.fromkeys((Form.FLOAT, Form.WEIGHTS), work.flops + 4 * byte) | {Form.INTEGER: integer + byte}
            moved = work.rows * (work.depth / math.prod(work.kernel) + work.width)
            if work.groups == 1:
                dynamic = Form.ROWS if work.kind == "product" else Form.DYNAMIC
                times[dynamic] = integer + byte + 25 * moved + self.node_time
        if work.weights < _FEWEST_WEIGHTS:
            del times[Form.WEIGHTS]
        if len(work.kernel) > 2:
            times = {form: times[form] for form in (Form.FLOAT, Form.WEIGHTS) if form in times}
        elif self.is_whole:
            times = {Form.INTEGER: times[Form.INTEGER]}
        return {form: self.node_time + time for form, time in times.items()}

    def other_times(self, node: Node, elements: float) -> dict[Form, float]:
        times = super().other_times(node, elements)
        if node.op_type not in OP_TYPES or node.op_type in _LAYERS or _pads_with_a_number(node):
            return times
        if not self.is_whole and (node.op_type == "BATCH_MATMUL" or _is_last_mean(node)):  # The first is very slow.
            return times
        plain = self.element_time if node.op_type in _MOVING.split() else _PLAIN_TIME
        each = _DELEGATED_TIME if node.op_type in _DELEGATED.split() else plain
        integer = {Form.INTEGER: 0 if node.op.keeps_bytes else self.node_time + elements * each}
        return integer if self.is_whole else times | integer

    def fixed_grid(self, node: Node) -> tuple[float, int] | None:
        return _FIXED_GRIDS.get(node.op_type)

    def keeps_grid(self, node: Node) -> bool:
        return node.op_type in _KEEP_GRID

    def shares_grid(self, node: Node) -> bool:
        return node.op_type in _JOINING.split()


def _is_last_mean(node: Node) -> bool:
    """The plain kernel rounds twice, which raises all channels alike, and a classifier's last layer adds that up."""
    return node.op_type == "MEAN" and len([*islice(reach([node], Node.successors), _HEAD_NODES)]) < _HEAD_NODES


def _pads_with_a_number(node: Node) -> bool:
    """The range of its data may not hold that. The least float, as before a pool, becomes the least integer."""
    value = node.operands[2] if isinstance(node.op, Pad) and len(node.operands) > 2 else None
    return value is not None and (value.tensor is None or (value.item() != 0 and value.item() > -1e30))
