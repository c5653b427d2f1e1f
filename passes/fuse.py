"""Fusing what follows a layer into its kernel, for the targets whose operators have that."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from itertools import dropwhile
from types import UnionType

from gir import sizes
from gir.errors import require
from gir.ir.node import Node, Value
from gir.ops.base import Opaque
from gir.ops.elementwise import Add, Clip, Relu
from gir.ops.layers import Activated, Dense
from gir.ops.linalg import Gemm, MatMul
from gir.ops.shapes import Reshape, Reshaping, Transpose
from gir.passes.manager.context import Context
from gir.passes.manager.registry import graph_pass
from gir.passes.rules.shapes.reshapes import simplify_reshapes
from gir.rewrite.edit import Edit

_MAX_MOVES = 3


@graph_pass()
def fuse_kernels(context: Context) -> None:
    """Put biases and activations into the operators before them, where the format has options for that.

    It comes last, since rules do not look inside the fused operators.
    """
    for graph in list(context.model.graphs()):
        for node in graph.sorted():
            if node.alive and (fuse := _FUSIONS.get(type(node.op))) and node.pure:
                with context.attempt(Edit(graph, node, "fuse_kernels", context.options)) as b:
                    b.replace(node.output, fuse(b, node))
    may_simplify = context.runs("simplify") and context.runs(simplify_reshapes.name)
    if may_simplify and any(map(_reshapes_twice, context.model.nodes())):
        context.rewrite(simplify_reshapes)


def _reshapes_twice(node: Node) -> bool:
    return isinstance(node.op, Reshaping) and isinstance(node.operands[0].op, Reshaping)


def _require_own(result: Value) -> None:
    is_plain = result.node.pure and len(result.node.outputs) == 1 and not isinstance(result.op, Opaque)
    require(is_plain and result.used_once and result.dtype.is_float, "something else needs what comes before it")


def _layer_behind(b: Edit, x: Value, moves: type | UnionType) -> tuple[Value, Callable[[Value], Value]]:
    """The result before any such moves, as follow a 1-D convolution, and what repeats them."""
    steps: list[Node] = []
    _require_own(x)
    while isinstance(x.op, moves) and len(steps) < _MAX_MOVES:
        steps.insert(0, x.node)
        _require_own(x := x.node.operands[0])
    return x, lambda fused: reduce(lambda y, step: b(step.op, y, *step.operands[1:]), steps, fused)


def _with_bias(b: Edit, node: Node) -> Value:
    x, bias = sorted(node.operands, key=lambda operand: operand.tensor is not None)
    require(bias.tensor is not None and x.shape == node.output.shape, "it adds no bias")
    product, reshape = _layer_behind(b, x, Reshaping)
    op, (data, w, *others) = product.op, [*product.node.operands, None, None]
    is_plain = op in (MatMul(transpose_b=True), Gemm(transpose_b=True)) or isinstance(op, Dense)
    require(is_plain and not any(others) and w.tensor is not None and w.rank == 2, "it follows no product with weights")
    own = tuple(dropwhile(lambda size: size == 1, bias.dims))
    fits = x.dims[x.rank - len(own) :] == own and sizes.product(own) == w.dims[0]
    require(fits, "it is not a bias for each output")
    vector = bias if bias.rank == 1 else b(Reshape, bias, [-1])
    return reshape(b(op if isinstance(op, Dense) else Dense(isinstance(op, MatMul)), data, w, vector))


def _with_activation(b: Edit, node: Node) -> Value:
    x, *bounds = node.operands
    result, reshape = _layer_behind(b, x, Reshaping | Transpose)
    require(None not in bounds and result.node.inputs, "it has no fused form")
    fused = Activated(result.op, node.op, tuple(bound.item() for bound in bounds))  # type: ignore[arg-type]
    return reshape(b(fused, *result.node.operands))


_FUSIONS: dict[type, Callable[[Edit, Node], Value]] = {Add: _with_bias, Relu: _with_activation, Clip: _with_activation}
