"""Moving padding and dilation into the convolutions and pools that can do them themselves."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gir.edit import Edit
from gir.errors import known, require
from gir.node import Value
from gir.ops.convolution import BiasAdd, Conv, Weights
from gir.ops.padding import BatchToSpace, Pad, SpaceToBatch, amounts
from gir.ops.pooling import AveragePool, MaxPool
from gir.ops.spatial import Pads, Windowed, static_pads
from gir.passes.registry import RuleSet
from gir.patterns import const
from gir.sizes import Dim

rules = RuleSet("fuse_windows", "Move Pad into convolutions and pools, and turn SpaceToBatch into dilation.")

_PADDED = Pad.of("x", const("pads"), const("fill") | None, mode="constant").named("padded")


def _joint_padding(op: Windowed, padded: Value, pads: Value, kernel: Sequence[Dim]) -> Pads:
    batch, channels, outer = op.split(amounts(pads))
    require(batch == channels == (0, 0), "it pads the batch or the channels")
    require(min(pads.ints()) >= 0, "it crops")
    own = known(static_pads(op.pads(op.space_of(padded), kernel)), "the layer's own padding")
    return known(static_pads([(a + c, b + d) for (a, b), (c, d) in zip(outer, own, strict=True)]), "the padding")


@rules.rule(Conv.of(_PADDED, "w", "bias"))
def pad_into_convolution(
    b: Edit, op: Conv, padded: Value, x: Value, pads: Value, fill: Value | None, w: Value, bias: Value | None
) -> Value:
    require(fill is None or fill.item() == 0, "it does not pad with zeros")
    return b(op.replace(padding=_joint_padding(op, padded, pads, op.kernel_of(w))), x, w, bias)


@rules.rule(AveragePool.of(_PADDED, ceil_mode=False))
def pad_into_average_pool(b: Edit, op: AveragePool, padded: Value, x: Value, pads: Value, fill: Value | None) -> Value:
    require(fill is None or fill.item() == 0, "it does not pad with zeros")
    require(op.counts_padding or not op.padded, "the Pad's zeros count and the pool's own padding does not")
    return b(op.replace(padding=_joint_padding(op, padded, pads, op.kernel), counts_padding=True), x)


@rules.rule(MaxPool.of(_PADDED, ceil_mode=False, dilated=False))
def pad_into_max_pool(b: Edit, op: MaxPool, padded: Value, x: Value, pads: Value, fill: Value | None) -> Value:
    require(fill is not None and fill.item() == -math.inf, "what it pads with could be the maximum")
    padding = _joint_padding(op, padded, pads, op.kernel)
    require(all(max(pair) < size for pair, size in zip(padding, op.kernel, strict=True)), "a window holds only padding")
    return b(op.replace(padding=padding), x)


_ON_BLOCKS = Conv.of(SpaceToBatch.of("x", "pads").named("blocks"), "w", None).named("conv").used_once()
ATROUS = BatchToSpace.of(_ON_BLOCKS | BiasAdd.of(_ON_BLOCKS, "bias", channels_last=True).used_once(), "crops")


@rules.rule(ATROUS)
def blocks_into_dilation(
    b: Edit,
    op: BatchToSpace,
    conv: Value,
    blocks: Value,
    x: Value,
    pads: Value,
    w: Value,
    bias: Value | None,
    crops: Value,
) -> Value:
    dilated = dilated_form(op, conv, blocks, pads, crops)
    runs_dilated = dilated.rank == 4 and dilated.weights is Weights.HWIO
    require(runs_dilated or b.options.target_format == "onnx", "TensorFlow's CPU kernel for it has no dilation")
    result = b(dilated, x, w, None)
    return result if bias is None else dilated.add_bias(b, result, bias)


def dilated_form(op: BatchToSpace, conv: Value, blocks: Value, pads: Value, crops: Value) -> Conv:
    """The one convolution that does what `ATROUS` matched."""
    inner = conv.op
    assert isinstance(inner, Conv)
    require(blocks.op == SpaceToBatch(op.block), "the blocks differ")
    require(inner.channels_last and len(op.block) == inner.rank - 2, "the blocks are not the convolution's axes")
    require(not (inner.padded or inner.strided or inner.dilated), "the convolution is not a plain one")
    net = [(p - c, q - d) for (p, q), (c, d) in zip(amounts(pads), amounts(crops), strict=True)]
    padding = known(static_pads(net), "the padding")
    require(min(map(min, padding)) >= 0, "it crops more than it pads")
    return inner.replace(dilations=op.block, padding=padding)
