"""Folding constant scales and shifts into the layers beside them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

from gir import sizes
from gir.errors import Decline, Final, known, require
from gir.ir.node import Node, Value
from gir.ir.tensor import Array
from gir.ops.base import Op
from gir.ops.convolution import BiasAdd, Conv, Convolution
from gir.ops.elementwise import Add, Div, Mul, Sub
from gir.ops.indexing import Concat, Split
from gir.ops.linalg import Einsum, Gemm, MatMul, Product
from gir.ops.normalization import BatchNorm, ChannelNorm, LayerNorm, RMSNorm, TrailingNorm, TrainingBatchNorm
from gir.ops.padding import BatchToSpace
from gir.ops.shapes import Reshaping, Transpose, inverse
from gir.ops.spatial import Spatial
from gir.passes.manager.registry import RuleSet
from gir.passes.rules.operands import any_of
from gir.rewrite.edit import Edit
from gir.rewrite.patterns import const, wildcard

fold_affine = RuleSet(
    "fold_affine",
    "Fold batch norms and constant scales and shifts into convolutions, matrix products and normalizations.",
)

_MAX_DISTANCE = 8  # How many nodes may lie between a scale and the layer that takes it.
_MAX_CHANNELS = 1 << 20  # Sizes are only declared, so a tiny file could ask for any number.
_MAX_ELEMENTS = 1 << 16  # A larger constant is not a scale or a bias.
_MILD_SCALE = 1e6  # Large weights are read only if a scale, or its inverse, is beyond this.
_SMALL_WEIGHTS = 16 << 10  # Bytes.
_MAX_CANCELLATION = 1e4
_MAX_MEAN = 1e3  # Of a batch norm, in deviations.
_MAX_COPY = 1 << 20  # Bytes of shared weights that are worth copying to save a multiplication.
_NO_BIAS = "the layer before it takes no bias"
_PASSING_ON = (Concat, Split, Transpose, Reshaping, BatchToSpace)
_NORMS = (ChannelNorm, LayerNorm, RMSNorm)


class Affine(NamedTuple):
    """x * scale + shift. Either may be absent; each is a float64 array of x's rank."""

    scale: Array | None = None
    shift: Array | None = None
    steps: int = 1  # How many nodes it stands for.

    def after(self, inner: Affine) -> Affine:
        """This applied to the result of `inner`."""
        moved = _times(inner.shift, self.scale) if inner.shift is not None else None
        shift = self.shift if moved is None else moved if self.shift is None else moved + self.shift
        if moved is not None and shift is not None:
            absorbs = np.abs(moved).max() > _MAX_CANCELLATION * max(np.abs(shift).max(), 1)
            require(not absorbs, "its shifts cancel, and the rounding between them shows")
        return Affine(_times(inner.scale, self.scale), shift, self.steps + inner.steps)

    def map(self, function: Callable[[Array], Array]) -> Affine:
        scale, shift = (None if array is None else function(array) for array in self[:2])
        return Affine(scale, shift, self.steps)

    @property
    def axes(self) -> set[int]:
        """The axes along which it varies."""
        return {axis for array in self[:2] if array is not None for axis, size in enumerate(array.shape) if size > 1}

    @property
    def is_lone_shift(self) -> bool:
        return self.scale is None and self.steps == 1


def _times(a: Array | None, b: Array | None) -> Array | None:
    return b if a is None else a if b is None else a * b


def _numbers(constant: Value, like: Value, layout: Spatial | None = None) -> Array:
    """A constant as float64, with the rank of `like`, which it must not enlarge. With a layout it is per channel."""
    require(known(constant.tensor, "a scale or shift").size <= _MAX_ELEMENTS, "its constant is too large")
    array = constant.array().astype(np.float64)
    if layout is not None:
        array = layout.per_channel(array, like.rank)
    require(array.size and array.ndim <= like.rank, "its constant changes the shape")
    array = array.reshape((1,) * (like.rank - array.ndim) + array.shape)
    require(all(n in (1, size) for n, size in zip(array.shape, like.dims, strict=True)), "its constant broadcasts")
    return array


def _as_affine(node: Node) -> tuple[Value, Affine]:
    """The operand that a node scales or shifts, and by what."""
    op, (x, *others) = node.op, node.operands
    require(x.dtype.is_float, "it is not on floats")
    with np.errstate(all="ignore"):
        if isinstance(op, BatchNorm):
            require(not any(value.used for value in node.outputs[1:]), "its statistics are used")
            scale, offset, mean, variance = (_numbers(other, x, op) for other in others)
            spread = np.abs(scale).max() + np.abs(offset).max()
            scale = scale / np.sqrt(variance + op.epsilon)
            cancels = np.abs(mean * scale).max() > _MAX_MEAN * spread
            require(not cancels, "its mean is so far above its deviation that folding it would cancel")
            return x, Affine(scale, offset - mean * scale)
        if isinstance(op, BiasAdd):
            return x, Affine(None, _numbers(others[0], x, op))
        if others[0].tensor is None:
            require(not isinstance(op, Div), "it divides by a variable")
            x, others = others[0], [x]
            if isinstance(op, Sub):
                return x, Affine(np.full((1,) * x.rank, -1.0), _numbers(others[0], x))
        array = _numbers(others[0], x)
        require(np.isfinite(array).all(), "its constant is not finite")
        if isinstance(op, Mul | Div):
            return x, Affine(array if isinstance(op, Mul) else 1 / array)
        return x, Affine(None, array if isinstance(op, Add) else -array)


def _constant(b: Edit, array: Array, like: Value) -> Value:
    with np.errstate(all="ignore"):
        constant = b.constant(array, like.dtype)
    require(np.isfinite(constant.array()).all(), "a folded constant would not be finite")
    return constant


def _scaled_weights(b: Edit, w: Value, factor: Array) -> Value:
    tensor = w.tensor
    if tensor is None:
        raise Decline("the weights are not constant")
    peak = np.abs(factor).max()
    require(np.isfinite(peak), "the scale is not finite")
    worth_a_copy = len(w.uses) <= 1 or tensor.nbytes <= _MAX_COPY or isinstance(b.root.op, BatchNorm)
    require(worth_a_copy, "the weights are large and shared")
    if w.dtype.bits < 32 or tensor.nbytes <= _SMALL_WEIGHTS or not 1 / _MILD_SCALE <= peak <= _MILD_SCALE:
        with np.errstate(all="ignore"):
            exact = w.array().astype(np.float64) * factor
        scaled = _constant(b, exact, w)
        error = np.abs(scaled.array().astype(np.float64) - exact).max(initial=0)
        allowed = np.abs(exact).max(initial=0) * (2**-8 if w.dtype.bits < 32 else 2**-23)
        require(error <= allowed, "the scaled weights would underflow")
        return scaled
    scaled = b(Mul, w, _constant(b, factor, w))
    require(scaled.tensor is not None, "the scaled weights would make the file larger")
    return scaled


def _vector(array: Array, like: Value, axis: int) -> Array:
    """An array that varies along this axis alone, with an entry for each position."""
    size: Any = like.dims[axis]
    require(isinstance(size, int) and array.size == array.shape[axis], "its constant is not per channel")
    return array.reshape(-1) if array.size == size else np.broadcast_to(array.reshape(-1), (size,))


def _relabel(array: Array, labels: str, term: str, w: Value) -> Array:
    """An array whose axes have these Einsum labels, arranged to broadcast against the operand that has `term`."""
    varying = {label: size for label, size in zip(labels, array.shape, strict=True) if size > 1}
    fits = all(term.count(label) == 1 and w.dims[term.index(label)] == size for label, size in varying.items())
    require(fits and len(set(labels)) == len(labels), "its constant varies along an axis that the weights lack")
    ordered = array.transpose(sorted(range(array.ndim), key=lambda axis: term.find(labels[axis])))
    return ordered.reshape([varying.get(label, 1) for label in term])


# A scale or shift after a layer


def _takes_affine(op: Op) -> bool:
    return op.affine or op.is_layer or isinstance(op, (_PASSING_ON, _NORMS))


def _leads_to_taker(x: Value) -> bool:
    """A quick look past other scales and shifts, before any numbers are read."""
    for _ in range(_MAX_DISTANCE):
        op = x.op
        if not op.affine or isinstance(op, _NORMS):
            return _takes_affine(op)
        variables = [y for y in x.node.operands if y is not None and y.tensor is None]
        if len(variables) != 1:
            return not variables
        x = variables[0]
    return False


_TAKER = wildcard().where(_leads_to_taker)


@fold_affine.rule(
    any_of((Mul, Add, Sub, Div, BiasAdd), _TAKER, const()) | Sub.of(const(), _TAKER) | BatchNorm.of(_TAKER, ...)
)
def fold_into_producer(b: Edit, node: Node) -> Value:
    if _is_bias_to_stay(b, node):
        raise Final(_NO_BIAS)
    return _absorb(b, *_as_affine(node), _MAX_DISTANCE)


def _is_bias_to_stay(b: Edit, node: Node) -> bool:
    """Whether it only shifts the result of a layer that takes no bias. That is common, and no numbers need be read."""
    op, (y, *others) = node.op, node.operands
    if isinstance(op, Add) and y.tensor is not None:
        y = others[0]
    if not (isinstance(op, (Add, BiasAdd)) and y.used_once):
        return False
    layer, operands = y.op, y.node.operands
    if isinstance(op, BiasAdd) and isinstance(layer, Conv) and not any(operands[2:]):
        with suppress(Decline):
            b(layer, *operands[:2], *others)
            return False
        return True
    return isinstance(layer, Einsum) or (isinstance(layer, MatMul) and not layer.on_matrices(*operands))


def _absorb(b: Edit, x: Value, affine: Affine, distance: int) -> Value:
    """`affine` of `x`, computed by the layer that `x` comes from."""
    node, op = x.node, x.op
    require(distance and node.pure and _takes_affine(op), "no layer before it can take it")
    b.device = node.device
    if isinstance(op, Split):
        return _through_split(b, x, op, affine, distance - 1)
    require(x.index == 0 and x.used_once, "something else needs the value as it is")
    if isinstance(op, MatMul | Einsum) and affine.scale is not None and not any(v.tensor for v in node.operands):
        return _through_product(b, x, affine, distance - 1)
    if isinstance(op, Convolution):
        return _into_convolution(b, x, op, affine)
    if isinstance(op, Product | Einsum):
        return _into_product(b, x, op, affine)
    if isinstance(op, ChannelNorm | TrailingNorm):
        return _into_normalization(b, x, op, affine)
    if op.affine:
        source, inner = _as_affine(node)
        return _absorb(b, source, affine.after(inner), distance - 1)
    if isinstance(op, Concat):
        require(not affine.is_lone_shift, "one shift would become several")
        return b(op, *(_absorb(b, *part, distance - 1) for part in _split(affine, node.operands, op.axis)))
    source, *others = node.operands
    return b(op, _absorb(b, source, _before_movement(affine, x, source), distance - 1), *others)


def _split(affine: Affine, parts: Sequence[Value], axis: int) -> list[tuple[Value, Affine]]:
    lengths: list[Any] = [part.dims[axis] for part in parts]
    require(all(isinstance(length, int) for length in lengths), "the parts' sizes are not known")

    def share(index: int) -> Affine:
        return affine.map(lambda a: a if a.shape[axis] == 1 else np.split(a, np.cumsum(lengths), axis)[index])

    return [(part, share(index)) for index, part in enumerate(parts)]


def _through_split(b: Edit, part: Value, op: Split, affine: Affine, distance: int) -> Value:
    """Scale one part, such as the queries of a joint projection."""
    node, scale = part.node, affine.scale
    require(len(part.uses) == 1 and not node.pinned and not node.followers, "something else needs the value as it is")
    require(not b.replacements, "another part has been scaled")
    require(scale is not None and affine.shift is None and not affine.axes, "only a plain factor moves across a Split")
    lengths: list[Any] = [value.dims[op.axis] for value in node.outputs]
    require(all(isinstance(length, int) for length in lengths), "the parts' sizes are not known")
    require(sum(lengths) <= _MAX_CHANNELS, "the parts are too long")
    factors = np.repeat([known(scale, "the scale").item() if value is part else 1 for value in node.outputs], lengths)
    whole = affine._replace(scale=np.moveaxis(factors.reshape(-1, *[1] * (part.rank - 1)), 0, op.axis))
    parts = b.results(op, _absorb(b, node.operands[0], whole, distance), *node.operands[1:])
    for old, new in zip(node.outputs, parts, strict=True):
        if old is not part:
            b.replace(old, new)
    return parts[part.index]


def _through_product(b: Edit, y: Value, affine: Affine, distance: int) -> Value:
    """A plain factor on a product of variables, such as attention's, may go to the layer behind either."""
    require(affine.shift is None and not affine.axes, "the weights are not constant")
    operands = list(y.node.operands)
    for position, x in enumerate(operands):
        try:
            operands[position] = _absorb(b, x, affine.map(methodcaller("reshape", (1,) * x.rank)), distance)
        except Decline:
            continue
        b.device = y.node.device
        return b(y.op, *(b.replacements.get(operand, operand) for operand in operands))
    raise Decline("the weights are not constant")


def _before_movement(affine: Affine, result: Value, source: Value) -> Affine:
    """What must be done to the operand of a node that only moves elements, to do `affine` to its result."""
    op = result.op
    if isinstance(op, Transpose):
        return affine.map(lambda array: array.transpose(inverse(op.perm)))
    if isinstance(op, BatchToSpace):
        require(all(axis > len(op.block) for axis in affine.axes), "its constant is not per channel")
        return affine
    # Reshaping keeps an axis intact if it and everything after it take up as many elements as before.
    shape, run = [1] * source.rank, 1
    require(len(affine.axes) <= 1, "its constant does not follow the reshaping")
    for axis in affine.axes:
        inner = sizes.product(result.dims[axis + 1 :])
        if isinstance(inner, int) and source.dims[-1:] == (result.dims[axis] * inner,):
            # The last axis may have been cut into heads: each one's number holds for all its elements.
            shape[-1], run = -1, inner
            break
        tail = [size for size in result.dims[axis:] if size != 1]
        starts = (start for start in range(source.rank) if [n for n in source.dims[start:] if n != 1] == tail)
        shape[known(max(starts, default=None), "where its constant's axis comes from")] = -1
    require(run <= _MAX_CHANNELS, "its constant would grow too long")
    return affine.map(lambda array: (array.repeat(run) if array.size > 1 else array).reshape(shape))


def _into_convolution(b: Edit, y: Value, op: Convolution, affine: Affine) -> Value:
    x, w, bias, *rest = y.node.operands
    axis = op.channel_axis(op.rank)
    if affine.scale is not None:
        spread = op.per_output if isinstance(op, Conv) else op.per_input
        shape = known(w.type.static_shape, "the weights' shape")
        w = _scaled_weights(b, w, spread(_vector(affine.scale, y, axis), shape))
    if bias is not None:
        affine = affine.after(Affine(None, _numbers(bias, y, op)))
    if affine.shift is None:
        return b(op, x, w, None, *rest)
    shift = _constant(b, _vector(affine.shift, y, axis), y)
    try:
        return b(op, x, w, shift, *rest)
    except Decline:
        same = affine.scale is None and bias is None
        return _separate_bias(b, y, affine, op.add_bias(b, y if same else b(op, x, w, None, *rest), shift))


def _into_product(b: Edit, y: Value, op: Product | Einsum, affine: Affine) -> Value:
    operands = list(y.node.operands)
    if isinstance(op, Gemm) and (c := operands.pop()) is not None:
        affine, op = affine.after(Affine(None, _numbers(c, y) * op.beta)), op.replace(beta=1.0)
    if affine.scale is not None:
        position = max(range(len(operands)), key=lambda i: (operands[i].tensor is not None, i))
        w = operands[position]
        require(w.tensor is not None, "the weights are not constant")
        terms, result = op.labels([y.rank if x.shape is None else x.rank for x in operands])
        operands[position] = _scaled_weights(b, w, _relabel(affine.scale, result, terms[position], w))
    if affine.shift is None:
        return b(op, *operands)
    per_column = y.rank > 1 and affine.shift.size == y.dims[-1] and affine.axes == {y.rank - 1}
    bias = _constant(b, affine.shift.reshape(affine.shift.shape[min(affine.axes, default=y.rank) :]), y)
    if isinstance(op, Gemm):
        return b(op.replace(beta=1.0), *operands, bias)
    matrices = isinstance(op, MatMul) and op.on_matrices(*operands)
    if isinstance(op, MatMul) and matrices:
        with suppress(Decline):
            return b(Gemm(op.transpose_a, op.transpose_b), *operands, bias)
    product = y if affine.scale is None else b(op, *operands)
    return _separate_bias(b, y, affine, b(BiasAdd(True) if matrices and per_column else Add, product, bias))


def _separate_bias(b: Edit, y: Value, affine: Affine, biased: Value) -> Value:
    """A shift that stays a node has gained something only if it is now the BiasAdd that the runtime fuses."""
    if affine.is_lone_shift:
        was_fusable = isinstance(b.root.op, BiasAdd) and b.root.operands[0] is y
        require(isinstance(biased.op, BiasAdd) and not was_fusable, _NO_BIAS)
    return biased


def _into_normalization(b: Edit, y: Value, op: ChannelNorm | TrailingNorm, affine: Affine) -> Value:
    require(not isinstance(op, TrainingBatchNorm), "the batch norm before it is in training mode")
    x, scale, *rest = y.node.operands
    layout, offset = op if isinstance(op, Spatial) else None, rest[0] if rest else None
    own = Affine(_numbers(scale, y, layout), offset and _numbers(offset, y, layout))
    require(affine.shift is None or not isinstance(op, RMSNorm), "RMSNorm has no offset")
    axes = op.axes(y.rank) if isinstance(op, TrailingNorm) else (op.channel_axis(y.rank),)
    shape: list[Any] = [size if axis in axes else 1 for axis, size in enumerate(y.dims)]
    fits = affine.axes | own.axes <= set(axes) and all(isinstance(size, int) for size in shape)
    require(fits, "its constant does not fit")
    merged = affine.after(own).map(lambda array: np.broadcast_to(array, shape).reshape([shape[i] for i in axes]))
    return b(op, x, *(_constant(b, array, scale) for array in merged[:2] if array is not None), *rest[1:])


# A scale before a layer


_SCALED = (Mul.of("_", const()) | Div.of("_", const()) | BatchNorm.of(...)).named("scaled").used_once()


def _leading_affine(scaled: Value) -> tuple[Value, Affine]:
    x, affine = _as_affine(scaled.node)
    assert affine.scale is not None
    halves_a_product = isinstance(x.op, Mul) and affine.scale.size == 1 and affine.scale.item() == 0.5
    require(not halves_a_product, "the factor may be part of a GELU, which the runtime fuses")
    return x, affine


@fold_affine.rule(Conv.of(_SCALED, const("w"), "bias"))
def fold_into_next_convolution(b: Edit, op: Conv, scaled: Value, w: Value, bias: Value | None) -> Value:
    x, (scale, shift, _) = _leading_affine(scaled)
    require(shift is None or not op.padded, "the padding is not shifted")
    shape = known(w.type.static_shape, "the weights' shape")
    scale, shift, _ = Affine(scale, shift).map(lambda a: op.per_input(_vector(a, x, op.channel_axis(op.rank)), shape))
    weights = _scaled_weights(b, w, known(scale, "the scale"))
    result = b(op, x, weights, bias)
    return result if shift is None else op.add_bias(b, result, _constant(b, op.sum_per_output(w.array() * shift), w))


@fold_affine.rule(Product.of(_SCALED, const("w"), "c"))
def fold_into_next_product(b: Edit, op: Product, scaled: Value, w: Value, c: Value | None) -> Value:
    x, (scale, shift, _) = _leading_affine(scaled)
    assert scale is not None
    require(scale.size == 1 or shift is not None, "the scale may be part of a normalization, which the runtime fuses")
    (left, right), _ = op.labels([x.rank, w.rank])
    weights = _scaled_weights(b, w, _relabel(scale, left, right, w))
    product = b(op, x, weights, *([c] if c else []))
    if shift is None:
        return product
    require(w.rank == 2, "the weights are batched")
    added = (w.array() * _relabel(shift, left, right, w)).sum(right.index("k"))
    return b(Add, product, _constant(b, added * (op.alpha if isinstance(op, Gemm) else 1), w))
