"""Sparse and ragged tensors, and segments."""

from gir.dialects.base import Reading, View
from gir.dialects.tf.dialect import tf
from gir.errors import require
from gir.ops import ragged, scatter, sparse
from gir.ops import sparse_arithmetic as arithmetic
from gir.ops.decoding import GreedyCTC
from gir.ops.elementwise import Add, Div, Maximum, Minimum, Mul

_SUMS = {
    "Sum": scatter.SortedSegmentSum(),
    "Mean": scatter.SortedSegmentSum(mean=True),
    "SqrtN": scatter.SortedSegmentSum(mean=True, root=True),
}

# Segments

tf.reads(_SUMS["Sum"], "SegmentSum")
tf.reads(_SUMS["Mean"], "SegmentMean")
for _name, _reduction in {"Max": "max", "Min": "min", "Prod": "mul"}.items():
    tf.reads(scatter.SortedSegmentReduce(_reduction), f"Segment{_name}")
tf.reads(ragged.Distribute, "DynamicPartition", count="num_partitions")
tf.reads(scatter.Stitch, "ParallelDynamicStitch")


@tf.views(*(f"SparseSegment{name}{suffix}" for name in _SUMS for suffix in ("", "WithNumSegments")))
def _picked_segments(n: Reading) -> View:
    n.ignore("sparse_gradient")
    name = n.node.op_type.removeprefix("SparseSegment").removesuffix("WithNumSegments")
    return _SUMS[name], n[0], n[2], n[1], n.get(3)


# Sparse tensors

tf.reads(sparse.SparseReshape, "SparseReshape")
tf.reads(sparse.SparseReorder, "SparseReorder")
tf.reads(sparse.SparseSlice, "SparseSlice")
tf.reads(sparse.SparseConcat, "SparseConcat", axis="concat_dim")
tf.reads(sparse.FillEmptyRows, "SparseFillEmptyRows")
tf.views("SparseSplit")(lambda n: (sparse.SparseSplit(n[0].item(), n["num_split"]), n[1], n[2], n[3]))
tf.views("SparseTensorDenseAdd")(lambda n: (scatter.ScatterND("add"), n[3], n[0], n[1]))
tf.reads(arithmetic.SparseSoftmax, "SparseSoftmax")
for _op in (Add, Mul, Div):
    tf.reads(arithmetic.SparseWithDense(_op()), f"SparseDenseCwise{_op.__name__}")
tf.reads(arithmetic.SparseWithSparse(Add()), "SparseAdd")
tf.reads(arithmetic.SparseWithSparse(Maximum()), "SparseSparseMaximum")
tf.reads(arithmetic.SparseWithSparse(Minimum()), "SparseSparseMinimum")
tf.reads(GreedyCTC, "CTCGreedyDecoder", merges="merge_repeated", blank="blank_index")


@tf.views("SparseTensorDenseMatMul")
def _sparse_product(n: Reading) -> View:
    require(not n[1].dtype.is_complex, "it multiplies complex numbers")
    return arithmetic.SparseProduct(n["adjoint_a"], n["adjoint_b"]), *n.inputs


@tf.views("SparseReduceSum", "SparseReduceMax", "SparseReduceSumSparse", "SparseReduceMaxSparse")
def _sparse_reduction(n: Reading) -> View:
    op = arithmetic.SparseReduceToSparse if n.node.op_type.endswith("Sparse") else arithmetic.SparseReduce
    return op("add" if "Sum" in n.node.op_type else "max", n[3].ints(), n["keep_dims"]), *n.inputs[:3]


# Ragged tensors

tf.reads(ragged.RaggedGather, "RaggedGather", ignoring="OUTPUT_RAGGED_RANK")
tf.reads(ragged.RaggedRange, "RaggedRange", dtype="Tsplits")
tf.reads(ragged.RaggedToSparse, "RaggedTensorToSparse")
tf.reads(sparse.FillEmptyRows(ragged=True), "RaggedFillEmptyRows")


@tf.views("RaggedTensorToTensor")
def _ragged_to_dense(n: Reading) -> View:
    kinds = n["row_partition_types"]
    has_height = kinds[:1] == ("FIRST_DIM_SIZE",)
    partitions = kinds[has_height:]
    is_valid = partitions and {*partitions} <= {"ROW_SPLITS", "VALUE_ROWIDS"} and kinds[0] != "VALUE_ROWIDS"
    require(is_valid and len(kinds) == len(n.inputs) - 3, "TensorFlow does not run it with these kinds of partition")
    return ragged.RaggedToDense(tuple(kind == "VALUE_ROWIDS" for kind in partitions), has_height), *n.inputs
