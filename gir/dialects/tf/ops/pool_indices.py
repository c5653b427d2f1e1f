"""The pool that also says where its maxima lie."""

from __future__ import annotations

from gir.dialects.base import Reading, View
from gir.dialects.tf.dialect import tf
from gir.dialects.tf.ops.windows import read_window, spatial_part, window_attrs
from gir.errors import require
from gir.ir.node import Value
from gir.ops.pool_indices import MaxPoolWithIndices
from gir.ops.pooling import MaxPool
from gir.rewrite.builder import Builder

_ORDERS = {True: (0, 1, 2, 3), False: (1, 2, 3)}  # By `include_batch_in_index`.


@tf.views("MaxPoolWithArgmax")
def _max_pool_with_argmax(n: Reading) -> View:
    pool = MaxPool(**read_window(n), kernel=spatial_part(n, n["ksize"]))
    return MaxPoolWithIndices(pool, _ORDERS[n["include_batch_in_index"]], n["Targmax"]), n[0]


@tf.emits(MaxPoolWithIndices)
def _emit_max_pool_with_argmax(b: Builder, op: MaxPoolWithIndices, x: Value) -> list[Value]:
    pool = op.pool
    require(pool.rank == 4 and not (pool.dilated or pool.ceil_mode), "TensorFlow's MaxPoolWithArgmax is plainer")
    attrs = window_attrs(pool.replace(channels_last=True), pool.space_of(x), pool.kernel, explicit=False)
    attrs |= {"data_format": None, "ksize": (1, *pool.kernel, 1)}
    if not pool.channels_last or op.order not in _ORDERS.values():
        return op.by_way_of(b, x, channels_last=True)
    attrs |= {"include_batch_in_index": 0 in op.order, "Targmax": op.dtype}
    return b.native_node("MaxPoolWithArgmax", [x], attrs).outputs
