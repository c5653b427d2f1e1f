"""Sorting values into bins, and counting them."""

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.tf.dialect import tf
from gir.errors import require
from gir.ir.node import Value
from gir.ops.bins import Bincount, Bucketize, CountToSparse, SearchSorted

tf.maps(Bucketize, "Bucketize", boundaries="boundaries")
tf.views("LowerBound")(lambda n: (SearchSorted(False, n["out_type"]), n[0], n[1]))
tf.views("UpperBound")(lambda n: (SearchSorted(True, n["out_type"]), n[0], n[1]))


def _counted(n: Reading) -> tuple[Value, ...]:
    """The numbers, and then what tells their rows apart."""
    if n.node.op_type.startswith("Ragged"):
        return n[1], n[0]
    if n.node.op_type.startswith("Sparse"):
        return n[1], n[0], n[2]
    require(n[0].rank == 1 or (n[0].rank == 2 and n.node.op_type != "Bincount"), "it flattens its operand")
    return (n[0],)


def _weights(n: Reading) -> Value | None:
    weights: Value = n.inputs[-1]
    return None if n.get("binary_output") or 0 in (weights.shape or ()) else weights


@tf.views("Bincount", "DenseBincount", "RaggedBincount", "SparseBincount")
def _bincount(n: Reading) -> View:
    (x, *layout), (size, weights) = _counted(n), n.inputs[-2:]
    require(size.shape == (), "its size is not a scalar")
    operands = (x, size, _weights(n), *layout)
    return Bincount(weights.dtype, n.get("binary_output", False)), *operands


@tf.views("DenseCountSparseOutput", "RaggedCountSparseOutput", "SparseCountSparseOutput")
def _count_to_sparse(n: Reading) -> View:
    x, *layout = _counted(n)
    size = n.literal(n["maxlength"], dtypes.int64) if n["maxlength"] >= 0 else None
    operands = (x, size, _weights(n), *layout)
    return CountToSparse(n["output_type"], n["binary_output"], n["minlength"]), *operands
