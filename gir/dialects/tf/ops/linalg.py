"""Matrix products."""

from gir.dialects.base import Reading, View
from gir.dialects.tf.dialect import tf
from gir.errors import require
from gir.ir.node import Value
from gir.ops.complex_numbers import OnConjugates
from gir.ops.linalg import Determinant, Einsum, MatMul
from gir.rewrite.builder import Builder

tf.maps(Determinant, "MatrixDeterminant")
tf.reads(Einsum, "Einsum", equation="equation")


@tf.views("MatMul")
def _matmul(n: Reading) -> View:
    n.ignore("grad_a", "grad_b")
    return MatMul(n["transpose_a"], n["transpose_b"], n[0].shape is None or n[1].shape is None), n[0], n[1]


@tf.views("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def _batch_matmul(n: Reading) -> View:
    n.ignore("grad_x", "grad_y")
    require(n[0].dtype is n[1].dtype is n.get("Tout", n[0].dtype), "it mixes element types")
    op = MatMul(n["adj_x"], n["adj_y"])
    adjoints = (0,) * op.transpose_a + (1,) * op.transpose_b
    return OnConjugates(op, adjoints) if n[0].dtype.is_complex and adjoints else op, n[0], n[1]


@tf.emits(MatMul)
def _emit_matmul(b: Builder, op: MatMul, x: Value, y: Value) -> Value:
    if op.on_matrices(x, y):
        return b.native("MatMul", x, y, transpose_a=op.transpose_a, transpose_b=op.transpose_b)
    require(all(v.shape is None or v.rank > 1 for v in (x, y)), "TensorFlow multiplies no vectors")
    if x.shape and y.shape and y.rank == 2 and x.dtype.is_float and not op.transpose_a:
        # This is one matrix product, where BatchMatMul would do one for each entry of the batch.
        return _emit_einsum(b, Einsum.spelled(*op.labels([x.rank, 2])), x, y)
    require(not (x.dtype.is_complex and (op.transpose_a or op.transpose_b)), "BatchMatMul would conjugate")
    return b.native("BatchMatMulV2", x, y, adj_x=op.transpose_a, adj_y=op.transpose_b)


@tf.emits(Einsum)
def _emit_einsum(b: Builder, op: Einsum, *operands: Value) -> Value:
    require(len(operands) <= 2, "TensorFlow's Einsum takes two operands at most")
    if "..." in op.equation and "->" in op.equation:  # What an ellipsis stands for may broadcast, and nothing else.
        return b.native("Einsum", *operands, equation=op.equation.replace(" ", ""))
    require(not op.broadcasts(operands), "TensorFlow's Einsum does not broadcast")
    return b.native("Einsum", *operands, equation=op.spelled(*op.labels([x.rank for x in operands])).equation)
