"""Fusing what follows a layer into its kernel, for the targets whose operators have that."""

from __future__ import annotations

from collections.abc import Callable

from gir.errors import require
from gir.ir.node import Node, Value
from gir.ops.base import Opaque
from gir.ops.elementwise import Add, Clip, Relu
from gir.ops.layers import Activated, Dense
from gir.ops.linalg import MatMul
from gir.passes.manager.context import Context
from gir.passes.manager.registry import graph_pass
from gir.rewrite.edit import Edit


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


def _require_own(result: Value) -> None:
    is_plain = result.node.pure and len(result.node.outputs) == 1 and not isinstance(result.op, Opaque)
    require(is_plain and result.used_once and result.dtype.is_float, "something else needs what comes before it")


def _with_bias(b: Edit, node: Node) -> Value:
    product, bias = sorted(node.operands, key=lambda operand: operand.tensor is not None)
    require(product.op == MatMul(transpose_b=True) and bias.tensor is not None, "it adds no bias to a product")
    _require_own(product)
    x, w = product.node.operands
    require(w.tensor is not None and w.rank == 2 and bias.shape == w.dims[:1], "it is not a bias for each output")
    return b(Dense(keeps_rank=True), x, w, bias)


def _with_activation(b: Edit, node: Node) -> Value:
    result, *bounds = node.operands
    _require_own(result)
    require(None not in bounds and result.node.inputs, "it has no fused form")
    return b(Activated(result.op, node.op, tuple(bound.item() for bound in bounds)), *result.node.operands)  # type: ignore[arg-type]


_FUSIONS: dict[type, Callable[[Edit, Node], Value]] = {Add: _with_bias, Relu: _with_activation, Clip: _with_activation}
