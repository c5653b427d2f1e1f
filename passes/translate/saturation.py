"""Keeping a runtime from the integer kernels whose sums saturate on some processors."""

from __future__ import annotations

import numpy as np

from gir import dtypes
from gir.ir.node import Node
from gir.ir.tensor import Tensor
from gir.ops.convolution import Conv
from gir.ops.quantization import Dequantize
from gir.passes.manager.context import Context
from gir.passes.manager.registry import graph_pass
from gir.rewrite.edit import Edit


@graph_pass()
def make_weights_unsigned(context: Context) -> None:
    """Store the int8 weights of quantized layers as uint8, with the same values.

    Without VNNI, x86 adds two products with int8 weights in 16 bits. Those with uint8 weights are added in 32.
    """
    for node in list(context.model.nodes()):
        if _is_signed_weights(node) and any(map(_multiplies_pairs_of_bytes, node.output.consumers)):
            with context.attempt(Edit(node.graph, node, "make_weights_unsigned", context.options)) as b:
                weights, scale, *zero = filter(None, node.operands)
                middle = _unsigned(zero[0].tensor) if zero else np.full(scale.dims, 128, np.uint8)
                b.replace(node.output, b(node.op, b.constant(_unsigned(weights.tensor)), scale, b.constant(middle)))


def _is_signed_weights(node: Node) -> bool:
    is_stored = isinstance(node.op, Dequantize) and all(x is None or x.tensor is not None for x in node.operands)
    return is_stored and node.operands[0].dtype is dtypes.int8


def _multiplies_pairs_of_bytes(node: Node) -> bool:
    op, factors = node.op, node.operands[:2]
    if not (op.is_layer and all(isinstance(x.op, Dequantize) and x.node.operands[0].dtype.bits == 8 for x in factors)):
        return False
    is_depthwise = isinstance(op, Conv) and op.groups > 1 and op.filter_dims(factors[1].dims)[:2] == (op.groups, 1)
    return not is_depthwise


def _unsigned(signed: Tensor) -> Tensor:
    return Tensor(dtypes.uint8, signed.shape, lambda: signed.numpy().view(np.uint8) ^ np.uint8(128))
