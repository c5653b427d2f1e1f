"""Sorting values into bins, and counting them."""

from gir.dialects.base import Reading, View
from gir.dialects.tf.dialect import tf
from gir.errors import require
from gir.ir.node import Value
from gir.ops.bins import Bincount, Bucketize, RaggedBincount, SearchSorted, SparseBincount

tf.maps(Bucketize, "Bucketize", boundaries="boundaries")
tf.views("LowerBound")(lambda n: (SearchSorted(False, n["out_type"]), n[0], n[1]))
tf.views("UpperBound")(lambda n: (SearchSorted(True, n["out_type"]), n[0], n[1]))


def _counting(n: Reading, op: type[Bincount], x: Value, *rows: Value) -> View:
    size, weights = n.inputs[-2:]
    require(size.shape == (), "its size is not a scalar")
    binary = n.get("binary_output", False)
    unweighted = binary or 0 in (weights.shape or ())
    return op(weights.dtype, binary), x, size, None if unweighted else weights, *rows


@tf.views("Bincount", "DenseBincount")
def _bincount(n: Reading) -> View:
    require(n[0].rank == 1 or (n[0].rank == 2 and n.node.op_type == "DenseBincount"), "it flattens its operand")
    return _counting(n, Bincount, n[0])


tf.views("RaggedBincount")(lambda n: _counting(n, RaggedBincount, n[1], n[0]))
tf.views("SparseBincount")(lambda n: _counting(n, SparseBincount, n[1], n[0], n[2]))
