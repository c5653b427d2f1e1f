"""Matrix products, and what they can do in place of the nodes around them."""

from __future__ import annotations

import math

from gir.errors import known, require
from gir.ir.node import Node, Value
from gir.ir.types import Type
from gir.ops.convolution import BiasAdd
from gir.ops.elementwise import Add, Elementwise
from gir.ops.linalg import Einsum, Gemm, MatMul, Product, last_two_swapped
from gir.ops.shapes import Reshape, Reshaping, Squeeze, Transpose, inverse
from gir.passes.manager.registry import RuleSet
from gir.rewrite.edit import Edit
from gir.rewrite.patterns import const

rules = RuleSet("fuse_products", "Move transposes, flattening and addends into matrix products.")


def _swaps_last_two(perm: tuple[int, ...]) -> bool:
    return perm == last_two_swapped(len(perm))


_SWAPPED = Transpose.of("x", perm=_swaps_last_two)


@rules.rule(Product.of(_SWAPPED, ...))
def transpose_into_left_operand(b: Edit, node: Node, op: Product, x: Value) -> Value:
    return b(op.replace(transpose_a=not op.transpose_a), x, *node.operands[1:])


@rules.rule(Product.of("_", _SWAPPED, ...))
def transpose_into_right_operand(b: Edit, node: Node, op: Product, x: Value) -> Value:
    return b(op.replace(transpose_b=not op.transpose_b), node.operands[0], x, *node.operands[2:])


@rules.rule(Transpose.of(MatMul.of("x", "y").named("product").used_once(), perm=_swaps_last_two))
def transpose_of_product(b: Edit, product: Value, x: Value, y: Value) -> Value:
    op = product.op
    assert isinstance(op, MatMul)
    require(x.rank > 1 and y.rank > 1, "an operand is a vector")
    require(y.tensor is None, "runtimes prepare constant weights only on the right")
    return b(MatMul(not op.transpose_b, not op.transpose_a), y, x)


def _labels(op: Einsum, operands: tuple[Value, ...]) -> tuple[list[str], str]:
    require("..." not in op.equation, "its equation has an ellipsis, whose axes may broadcast")
    return op.labels([operand.rank for operand in operands])


@rules.rule(Einsum.of(Transpose.of("x").named("moved"), ...) | Einsum.of("_", Transpose.of("x").named("moved"), ...))
def transpose_into_einsum(b: Edit, node: Node, op: Einsum, moved: Value, x: Value) -> Value:
    assert isinstance(moved.op, Transpose)
    require(moved.used_once, "something else needs the transpose")
    operands, (terms, result) = list(node.operands), _labels(op, node.operands)
    position = operands.index(moved)
    operands[position], terms[position] = x, "".join(terms[position][axis] for axis in inverse(moved.op.perm))
    return b(Einsum.spelled(terms, result), *operands)


@rules.rule(Transpose.of(Einsum.of(...).named("summed").used_once()))
def transpose_of_einsum(b: Edit, op: Transpose, summed: Value) -> Value:
    assert isinstance(summed.op, Einsum)
    terms, result = _labels(summed.op, summed.node.operands)
    return b(Einsum.spelled(terms, "".join(result[axis] for axis in op.perm)), *summed.node.operands)


@rules.rule(Einsum.of("x", "y"))
def einsum_to_matmul(b: Edit, op: Einsum, x: Value, y: Value | None) -> Value | None:
    if y is None:
        return None
    (left, right), result = op.labels([x.rank, y.rank])
    summed = set(left + right) - set(result)
    if len(summed) != 1 or len(result) < 2 or len(set(result)) != len(result):
        return None
    depth, batch, rows, columns = summed.pop(), result[:-2], result[-2], result[-1]
    for term, free in ((left, rows), (right, columns)):
        if not batch.endswith(term[:-2]) or set(term[-2:]) != {free, depth}:
            return None
    depths = x.dims[left.index(depth)], y.dims[right.index(depth)]
    require(depths[0] == depths[1] or 1 not in depths, "the summed axis broadcasts")
    transpose_b = right[-1] == depth
    if transpose_b and y.tensor is not None:
        y, transpose_b = b(Transpose(last_two_swapped(y.rank)), y), False
    product = b(MatMul(left[-1] != depth, transpose_b), x, y)
    return product if isinstance(product.op, MatMul) else None


def _is_of_matrices(product: Value) -> bool:
    return isinstance(product.op, MatMul) and product.op.on_matrices(*product.node.operands)


@rules.rule(Add.of(MatMul.of("x", "y").named("product").where(_is_of_matrices).used_once(), "c"))
def addend_into_gemm(b: Edit, product: Value, x: Value, y: Value, c: Value) -> Value:
    op = product.op
    assert isinstance(op, MatMul)
    fits = c.rank <= 2 and all(n in (1, size) for n, size in zip(c.dims[::-1], product.dims[::-1], strict=False))
    require(fits, "the addend may broadcast the product")
    return b(Gemm(op.transpose_a, op.transpose_b), x, y, c)


_FLAT_PRODUCT = (
    Product.of(Reshaping.of("x", ...).named("flat"), "w", "c", transpose_a=False).named("product").used_once()
)


@rules.rule(Reshaping.of(_FLAT_PRODUCT | BiasAdd.of(_FLAT_PRODUCT, "bias").used_once(), ...))
def unflatten_product(
    b: Edit, node: Node, product: Value, flat: Value, x: Value, w: Value, c: Value | None, bias: Value | None
) -> Value:
    """Flatten the leading axes, multiply, and bring them back: a batched product does all that."""
    op = product.op
    assert isinstance(op, Product)
    require(flat.rank == w.rank == 2 and x.rank > 2 and x.dims[-1] == flat.dims[1], "it does not flatten leading axes")
    require(node.output.dims == (*x.dims[:-1], product.dims[1]), "the result does not get the operand's axes back")
    require(not isinstance(op, Gemm) or op.alpha == op.beta == 1, "the product is scaled")
    require(c is None or (bias is None and (c.rank < 2 or c.dims[0] == 1)), "its addend differs from row to row")
    if op.transpose_b and w.tensor is not None:
        w, op = b(Transpose((1, 0)), w), op.replace(transpose_b=False)
    result = b(MatMul(False, op.transpose_b), x, w)
    return b(Add, result, c) if c else b(BiasAdd(True), result, bias) if bias else result


_MOVED = Transpose.of("x").named("moved").used_once()
_FEATURES = Reshaping.of(_MOVED | Elementwise.of(_MOVED).named("activated").used_once(), ...).named("flat").used_once()


@rules.rule(Product.of(_FEATURES, const("w"), ..., transpose_a=False))
def transpose_into_weights(
    b: Edit, node: Node, op: Product, flat: Value, activated: Value | None, moved: Value, x: Value, w: Value
) -> Value:
    """A dense layer on a flattened image does not mind the order of its features, if its weights follow."""
    assert isinstance(moved.op, Transpose)
    perm, features = moved.op.perm, known(Type(shape=moved.dims[1:]).static_shape, "the number of features")
    depth = math.prod(features)
    require(perm[0] == 0 and flat.rank == w.rank == 2 and flat.dims[1] == depth > 0, "it does not flatten each image")
    require(len(w.uses) == 1 and not isinstance(flat.op, Squeeze), "the weights are shared, or nothing is flattened")
    back = inverse(perm)[1:]
    if op.transpose_b:
        w = b(Reshape, b(Transpose((0, *back)), b(Reshape, w, [-1, *features])), [-1, depth])
    else:
        turn = Transpose((*(axis - 1 for axis in back), len(back)))
        w = b(Reshape, b(turn, b(Reshape, w, [*features, -1])), [depth, -1])
    require(w.tensor is not None, "the reordered weights would make the file larger")
    reordered = b(flat.op, b(activated.op, x) if activated else x, *flat.node.operands[1:])
    require(reordered.dims[1] == depth, "its shape refers to the transposed axes")
    return b(op, reordered, w, *node.operands[2:])
