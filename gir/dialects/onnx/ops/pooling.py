"""Pools."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.onnx.dialect import onnx
from gir.dialects.onnx.ops import reduction  # noqa: F401  (Its emitters come first, so that they are tried last.)
from gir.dialects.onnx.ops.windows import auto_pad_is_reliable, emits_spatial, read_window, window_attrs
from gir.errors import known, require
from gir.ir.node import Value
from gir.ops.pool_indices import MaxPoolWithIndices, MaxUnpool
from gir.ops.pooling import AveragePool, LpPool, MaxPool, Pool
from gir.ops.reduction import ReduceL1, ReduceL2, ReduceMax, ReduceMean, Reduction
from gir.rewrite.builder import Builder
from gir.sizes import Dim, ceil_divide

_DISPUTED = "ONNX's checker and runtime disagree on its last window"


def _view(n: Reading, kind: type[Pool], **parameters: Any) -> View:
    kernel = n["kernel_shape"]
    op = kind(**read_window(n, len(kernel)), kernel=kernel, truncates=True, **parameters)
    automatic = isinstance(op.padding, str)
    require(not automatic or auto_pad_is_reliable(op, kernel, 1), "the runtimes disagree on its padding")
    has_gaps = any(size < stride for size, stride in zip(kernel, op.strides, strict=True))
    disputed = automatic and has_gaps and n.get("ceil_mode") and n.opset < 22
    require(not disputed, _DISPUTED)
    op, space = op.replace(ceil_mode=bool(n.get("ceil_mode")) and not automatic), op.space_of(n[0])
    op.result_space(space, kernel)  # Declines if the window is larger than the data.
    miscounts = op.ceil_mode and op.dilated and parameters.get("counts_padding")
    require(not miscounts, "the runtimes disagree on what it counts")
    require(n.opset >= 22 or not _has_disputed_window(op, space), _DISPUTED)
    return op, n[0]


def _has_disputed_window(op: Pool, space: Sequence[Dim]) -> bool:
    """Before opset 22, the specification counts a last window that starts in the padding."""
    if not op.ceil_mode:
        return False
    axes = zip(space, op.pads(space, op.kernel), op.extents(op.kernel), op.strides, strict=True)
    counts = tuple(ceil_divide(size + sum(pads) - extent, stride) + 1 for size, pads, extent, stride in axes)
    return counts != op.result_space(space, op.kernel)


@onnx.views("MaxPool")
def _max_pool(n: Reading) -> View:
    by_columns, pool = bool(n.get("storage_order")), _view(n, MaxPool)[0]
    assert isinstance(pool, MaxPool)
    return pool if len(n.node.outputs) == 1 else MaxPoolWithIndices(pool, _index_order(pool, by_columns)), n[0]


def _index_order(pool: Pool, by_columns: bool) -> tuple[int, ...]:
    return 0, 1, *pool.spatial_axes(pool.rank)[:: -1 if by_columns else 1]


onnx.views("AveragePool")(lambda n: _view(n, AveragePool, counts_padding=bool(n.get("count_include_pad"))))
onnx.views("LpPool")(lambda n: _view(n, LpPool, p=n["p"]))


@emits_spatial(MaxPool, AveragePool, LpPool)
def _emit_pool(b: Builder, op: Pool, x: Value) -> Value:
    return b.native(op.name, x, **_pool_attrs(b, op, x))


@onnx.emits(MaxPoolWithIndices)
def _emit_pool_with_indices(b: Builder, op: MaxPoolWithIndices, x: Value) -> list[Value]:
    by_columns = op.order != _index_order(op.pool, False)
    if op.pool.channels_last or op.order != _index_order(op.pool, by_columns) or op.dtype is not dtypes.int64:
        return op.by_way_of(b, x, channels_last=False)
    attrs = _pool_attrs(b, op.pool, x) | {"storage_order": by_columns or None}
    return b.native_node("MaxPool", [x], attrs, outputs=2).outputs


def _pool_attrs(b: Builder, op: Pool, x: Value) -> dict[str, Any]:
    if b.opset < 22 and _has_disputed_window(op, op.space_of(x)):
        tight = op.tightened(op.space_of(x))
        require(isinstance(op, MaxPool) or tight.padding == op.padding, "this opset counts its last window differently")
        op = tight
    attrs = window_attrs(op, op.space_of(x), op.kernel)
    if isinstance(op, AveragePool):
        attrs["count_include_pad"] = op.counts_padding or None
    if isinstance(op, LpPool):
        attrs["p"] = op.p
    return {"ceil_mode": op.ceil_mode or None, **attrs}


@onnx.views("MaxUnpool")
def _max_unpool(n: Reading) -> View:
    kernel = n["kernel_shape"]
    strides, pads = n.get("strides") or (1,) * len(kernel), n.get("pads") or (0, 0) * len(kernel)
    require(len(kernel) == len(strides) == len(pads) / 2, "its window is malformed")
    return MaxUnpool(kernel, strides, tuple(map(operator.add, pads, pads[len(kernel) :]))), n[0], n[1], n.get(2)


@onnx.views("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def _global_pool(n: Reading) -> View:
    kinds: dict[Any, type[Reduction]] = {"GlobalAveragePool": ReduceMean, "GlobalMaxPool": ReduceMax}
    kind = kinds.get(n.node.op_type) or known({1: ReduceL1, 2: ReduceL2}.get(n["p"]), "its norm")
    require(n[0].rank > 2, "its data has no spatial axes")
    return kind(tuple(range(2, n[0].rank)), True), n[0]


@onnx.emits(ReduceMean)
def _emit_global_pool(b: Builder, op: Reduction, x: Value) -> Value:
    """ONNX Runtime keeps its blocked layout across a global pool, but not across the reduction that equals it."""
    require(op.keepdims and x.rank == 4 and op.axes == (2, 3), "it is not over an image's spatial axes")
    return b.native("GlobalAveragePool", x)
