"""From float operators between `Dequantize` and `Quantize` to integer operators, for the targets that have those.

    Quantize(Conv(Pad(Dequantize(x)), Dequantize(w)))  ->  Quantized(Conv)(Quantized(Pad)(x), w)

Moving either of the two across an operator that only picks elements is exact. A kernel that computes rounds in its own
way, and may land a step from the float operator.
"""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np

from gir import dtypes
from gir.dtypes import DType
from gir.errors import Decline, known, require
from gir.ir.model import Model
from gir.ir.node import Node, Value
from gir.ops import elementwise as ops
from gir.ops.base import Op
from gir.ops.indexing import Concat, Stack
from gir.ops.layers import Activated, Dense, unactivated
from gir.ops.linalg import MatMul
from gir.ops.movement import Movement
from gir.ops.padding import BatchBlocks, DepthBlocks, Pad
from gir.ops.pooling import MaxPool
from gir.ops.quantization import Dequantize, Quantize
from gir.ops.quantized import Levels, Quantized
from gir.ops.reduction import ArgExtreme, Extreme, Reduction
from gir.ops.resize import Resize
from gir.ops.shapes import Reshaping, Transpose, Unsqueeze
from gir.passes.fuse import fuse_kernels
from gir.passes.manager.context import Context
from gir.passes.manager.registry import graph_pass
from gir.passes.prune import remove_unneeded
from gir.passes.quantize.stored import BYTES, Stored, StoredLayer, compute, has_stored_weights, levels_at, real_constant
from gir.passes.rules.algebra.clipping import clipping
from gir.passes.rules.cleanup.duplicates import merge_duplicates
from gir.passes.rules.shapes.reshapes import simplify_reshapes
from gir.rewrite.edit import Edit
from gir.rewrite.patterns import wildcard
from gir.rewrite.rules import Rule
from gir.targets.integers import scheme_for
from gir.text import listed

_CLAMPS = ops.Relu | ops.Clip
_KEEP_ALL = Reshaping | Transpose | Pad | Concat | Stack | DepthBlocks | ops.Maximum | ops.Minimum | _CLAMPS
# With fast math, a result whose scale the kernel dictates is rounded again, unless to steps much finer than those.
_FINEST = 0.75
_ZERO_POINTS = "weights with a zero point need the old uint8 kernels, which --fast-math accepts"


@graph_pass(heeds=["fast_math"])
def fuse_integers(context: Context) -> None:
    """Make integer operators of float ones between dequantizing and quantizing, where the format has those.

    Converting and `quantize` run it. `optimize` does not, since the kernels round in their own ways.
    """
    model = context.model
    if Quantized not in model.dialect.emitters:
        return
    usual, is_loose = _usual_type(model), context.options.fast_math
    if usual is dtypes.uint8 and not is_loose:
        context.note(f"the layers compute in float, since {_ZERO_POINTS}")
        return
    kinds = sorted(BYTES, key=lambda dtype: dtype is not usual) if is_loose else [usual]
    reasons: dict[Node, str] = {}

    def retype_integers(b: Edit, node: Node, x: Value) -> Value:
        require(x.dtype in BYTES and x.dtype is not usual, "it has the type already")
        integers = levels_at(x.node).retyped(x.dtype, usual).quantize(b, x.node.operands[0], usual)
        return levels_at(node).retyped(x.dtype, usual).dequantize(b, integers)

    def fuse_integer_kernel(b: Edit, node: Node, op: Quantize, y: Value) -> Value | None:
        for dtype in kinds if op.dtype in BYTES else ():
            try:
                is_odd = has_stored_weights(y.node) and _needs_uint8(Stored.behind(y.node.operands[1]))
                require(is_loose or not is_odd, _ZERO_POINTS)
                return _kernel(b, y.node, levels_at(node).retyped(op.dtype, dtype), dtype).as_type(b, op.dtype).integers
            except Decline as reason:
                reasons.setdefault(y.node, str(reason))
        return None

    retyping = Rule(Dequantize.of(Quantize.of(...).named("x").where(lambda x: not x.pins), ...), retype_integers)
    computed = wildcard("y").used_once().where(lambda y: y.node.inputs and not isinstance(y.op, Dequantize))
    context.rewrite(unfuse, _lift, retyping, merge_duplicates)
    context.rewrite(_sink, _as_dense, *_absorbing, clipping)
    fuse_kernels(context)
    fusing = Rule(Quantize.of(computed, ...), fuse_integer_kernel)
    context.rewrite(merge_duplicates, _requantize, clipping, fusing, _hoist, _sink, _activate_hybrid)
    context.rewrite(simplify_reshapes)
    remove_unneeded(model)
    _note_float_layers(context, reasons)


def _usual_type(model: Model) -> DType:
    """Only kernels for uint8 take weights with a zero point, and only those for int8 a scale for each channel."""
    votes = Counter[DType]()
    for node in filter(has_stored_weights, model.nodes()):
        with suppress(Decline):
            weights = Stored.behind(node.operands[1])
            votes[dtypes.int8] += weights.levels.scale.size > 1
            votes[dtypes.uint8] += _needs_uint8(weights)
    return max(BYTES, key=votes.__getitem__)


def _needs_uint8(weights: Stored) -> bool:
    return weights.levels.scale.size == 1 and weights.centred() is None


def _note_float_layers(context: Context, reasons: dict[Node, str]) -> None:
    left: dict[str, list[str]] = {}
    for node in filter(has_stored_weights, context.model.nodes()):
        if isinstance(node.operands[0].op, Dequantize):
            left.setdefault(reasons.get(node, "what follows is not just quantizing"), []).append(node.title)
    for reason, names in left.items():
        context.note(f"{listed(names, 3)} compute{'s' * (len(names) == 1)} in float: {reason}")


def _unfuse(b: Edit, node: Node, op: Activated) -> Value:
    return op.decompose(b, *node.operands)


unfuse = Rule(Activated.of(...), _unfuse)


# Operators whose results are among the elements of their operands


def _picks(x: Value) -> bool:
    op = x.op
    is_choice = isinstance(op, Movement | DepthBlocks | BatchBlocks | MaxPool | Extreme | ops.Maximum | ops.Minimum)
    return x.node.pure and (is_choice or (isinstance(op, Resize) and op.mode == "nearest"))


def _data(node: Node) -> list[Value]:
    operands = node.operands[:1] if isinstance(node.op, _CLAMPS) else node.operands
    return [x for x in operands if x is not None and x.dtype.is_float]


def _picked(b: Edit, node: Node, integers: dict[Value, Value], levels: Levels) -> list[Value]:
    operands = [Stored(integers[x], levels) if x in integers else x for x in node.operands]
    value = integers.get(node.operands[2]) if isinstance(node.op, Pad) and len(operands) > 2 else None
    if value is not None and value.tensor is not None and value.item() == levels.grid[1]:
        del operands[2]  # Delegates pad only with zeros.
    if isinstance(node.op, ArgExtreme):
        return compute(b, node.op, operands, [None], [node.output.dtype])
    dtype, count = next(iter(integers.values())).dtype, len(node.outputs)
    return compute(b, node.op, operands, [levels] * count, [dtype] * count)


def lift_dequantize(b: Edit, node: Node, x: Value) -> Value:
    """Brings it back to its `Quantize`, where the layout has put something between the two."""
    require(x.dtype in BYTES and (levels := levels_at(node)).scale.size == 1, "it has a scale for each channel")
    source, *others = x.node.operands
    require(source.tensor is None, "it is of weights")
    return b(x.op, levels.dequantize(b, source), *others)


def sink_dequantize(b: Edit, node: Node, x: Value) -> list[Value]:
    levels, dtype = (first := Stored.behind(x)).levels, first.integers.dtype
    if first.integers.tensor is not None and isinstance(node.op, Transpose | Reshaping):
        return [_moved_weights(b, node, first).real(b)]
    integers = {}
    for each in _data(node):
        if each.tensor is not None:
            integers[each] = levels.quantize(b, each, dtype)
            real = (integers[each].array().astype(np.float32) - levels.grid[1]) * np.float32(levels.grid[0])
            require(np.array_equal(real, each.array()), "a constant lies between the levels")
        else:
            own = Stored.behind(each)
            require(own.levels.grid == levels.grid and own.integers.dtype is dtype, "the scales differ")
            integers[each] = own.integers
    results = _picked(b, node, integers, levels)
    return results if isinstance(node.op, ArgExtreme) else [levels.dequantize(b, y) for y in results]


def _moved_weights(b: Edit, node: Node, weights: Stored) -> Stored:
    moved, levels = b(node.op, weights.integers, *node.operands[1:]), weights.levels
    require(moved.tensor is not None, "its shape is computed")
    if levels.scale.size == 1:
        return Stored(moved, levels)
    if isinstance(node.op, Transpose):
        return Stored(moved, levels._replace(axis=node.op.perm.index(levels.axis)))
    shape, before = moved.array().shape, weights.integers.array().shape
    # The channels may have merged with the axes beside them, so that their scales repeat.
    run, count = int(np.prod(before[levels.axis + 1 :])), levels.scale.size
    for axis, size in enumerate(shape):
        repeats, rest = divmod(run, int(np.prod(shape[axis + 1 :])) or 1)
        if repeats and not rest and not size % (repeats * count):
            own = np.arange(size) // repeats % count
            return Stored(moved, Levels.of(levels.scale.numpy()[own], levels.zero.numpy()[own], axis))
    raise Decline("its channels no longer lie along one axis")


def hoist_quantize(b: Edit, node: Node, op: Quantize, y: Value) -> Value:
    levels, data = levels_at(node), _data(y.node)
    require(op.dtype in BYTES and levels.scale.size == 1 and len(y.node.outputs) == 1, "it has no such kernel")
    is_cheap = isinstance(y.op, _KEEP_ALL) or all(x.used_once or isinstance(x.op, Dequantize) for x in data)
    require(is_cheap, "it would quantize more elements")
    return _picked(b, y.node, {x: levels.quantize(b, x, op.dtype) for x in data}, levels)[0]


def requantize(b: Edit, node: Node, op: Quantize, y: Value) -> Value:
    stored, levels = Stored.behind(y), levels_at(node)
    if stored.integers.tensor is not None:
        return levels.quantize(b, b.constant(real_constant(y)), op.dtype)
    return stored.requantized(b, levels, op.dtype)


_lift = Rule(Dequantize.of((Transpose.of(...) | Reshaping.of(...)).named("x").used_once(), ...), lift_dequantize)
_sink = Rule(
    Op.of(Dequantize.of(...).named("x"), ...).where(lambda y: _picks(y) or isinstance(y.op, ArgExtreme)),
    sink_dequantize,
)
_hoist = Rule(
    Quantize.of(wildcard("y").used_once().where(lambda y: _picks(y) or isinstance(y.op, _CLAMPS)), ...), hoist_quantize
)
_requantize = Rule(Quantize.of(Dequantize.of(...).named("y"), ...), requantize)


# Layers


def as_dense(b: Edit, node: Node) -> Value:
    return StoredLayer.at(b, node).in_floats(b)


def absorb_into_layer(b: Edit, op: Op, y: Value, constant: Value) -> Value:
    layer, numbers = StoredLayer.at(b, y.node), real_constant(constant)
    is_per_output = numbers.size == 1 or numbers.size == numbers.shape[-1] == layer.outputs
    require(is_per_output and numbers.ndim <= y.rank, "it is not a constant for each channel")
    return (layer.plus if isinstance(op, ops.Add) else layer.times)(numbers.reshape(-1)).in_floats(b)


def activate_hybrid(b: Edit, node: Node, y: Value) -> Value:
    layer, bounds = y.op, tuple(known(bound, "a bound").item() for bound in node.operands[1:])
    assert isinstance(layer, Quantized)
    require(layer.types == (dtypes.float32,) and not isinstance(layer.op, Activated), "it has no place for it")
    operands = [Stored(x, levels) if levels else x for x, levels in zip(y.node.operands, layer.operands, strict=True)]
    return compute(b, Activated(layer.op, node.op, bounds), operands, layer.results, layer.types)[0]  # type: ignore[arg-type]


_layer = wildcard("y").used_once().where(lambda y: has_stored_weights(y.node) and not isinstance(y.op, Activated))
_as_dense = Rule(MatMul.of(..., transpose_b=False).where(lambda y: has_stored_weights(y.node)), as_dense)
_absorbing = [Rule(op.of(_layer, "constant"), absorb_into_layer) for op in (ops.Add, ops.Mul)]
_hybrid = Quantized.of(...).named("y").used_once()
_activate_hybrid = Rule(ops.Relu.of(_hybrid) | ops.Clip.of(_hybrid, ...), activate_hybrid)


# Kernels that compute


def _kernel(b: Edit, node: Node, levels: Levels, dtype: DType) -> Stored:
    require(node.pure and len(node.outputs) == 1 and levels.scale.size == 1, "its result has a scale for each channel")
    if has_stored_weights(node):
        return Stored(StoredLayer.at(b, node).in_integers(b, levels, dtype), levels)
    op, data = unactivated(node.op), _data(node)
    require(isinstance(op, MatMul) or not (op.is_layer or isinstance(op, Dense)), "its weights are not integers")
    require(any(x.tensor is None for x in data) and not _picks(node.output), "it computes nothing")
    stored = {x: _operand(b, x).as_type(b, dtype) for x in data}
    operands: list[Any] = [stored.get(x, x) for x in node.operands]
    scheme = known(scheme_for(b.target._replace(device=None)), "the target's integers")
    own = stored[data[0]].levels if scheme.keeps_grid(node) else levels
    if fixed := scheme.fixed_grid(node):
        own = Levels.of(*fixed).retyped(scheme.activations, dtype)
    is_near = b.options.fast_math and levels.grid[0] >= _FINEST * own.grid[0]
    require(own.grid == levels.grid or is_near, "its kernel dictates another scale")
    try:
        result = Stored(compute(b, node.op, operands, [own], [dtype])[0], own)
    except Decline:
        if not (isinstance(op, Reduction) and op.keepdims):
            raise
        # Without the axes it may have another kernel.
        reduced = Stored(compute(b, op.replace(keepdims=False), operands, [own], [dtype])[0], own)
        result = Stored(compute(b, Unsqueeze(tuple(op.axes_for(data[0].rank))), [reduced], [own], [dtype])[0], own)
    return Stored(result.requantized(b, levels, dtype), levels)


def _operand(b: Edit, x: Value) -> Stored:
    """A single float is a level of its own."""
    if x.tensor is None or x.tensor.size != 1 or not 1e-20 < abs(x.item()) < 1e20:
        return Stored.behind(x)
    return Stored(b.constant(127 * np.sign(x.array()), dtypes.int8), Levels.of(abs(x.item()) / 127, 0))
