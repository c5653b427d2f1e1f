"""The activations that an operator can have fused into it."""

from __future__ import annotations

from typing import Any

from gir.dialects.base import Reading, View
from gir.dialects.tflite.dialect import tflite
from gir.errors import known, require
from gir.ir.node import Value
from gir.ops.base import Op
from gir.ops.elementwise import Clip, Elementwise, Relu, Tanh
from gir.ops.layers import Activated
from gir.rewrite.builder import Builder

FUSED = "fused_activation_function"
CLIPS = {"RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
_CLAMPS: dict[str, tuple[Elementwise, tuple[float, ...]]] = {
    "RELU": (Relu(), ()),
    **{name: (Clip(), CLIPS[name]) for name in ("RELU6", "RELU_N1_TO_1")},
}
# The kernels of the others that have the option ignore it, or refuse it.
_APPLY_IT = (
    "ADD SUB MUL DIV CONV_2D DEPTHWISE_CONV_2D CONV_3D TRANSPOSE_CONV FULLY_CONNECTED MAX_POOL_2D AVERAGE_POOL_2D"
)


def activated(n: Reading, op: Op, *operands: Value | None) -> View:
    """The view of a node that clamps its result, or may."""
    if n[FUSED] == "NONE":
        return op, *operands
    return Activated(op, *known(_CLAMPS.get(n[FUSED]), f"what its kernel does with {n[FUSED]}")), *operands


def cell_activation(n: Reading) -> dict[str, Any]:
    """The parameters of a recurrent layer, whose kernel has more than clamps."""
    choices: dict[str, tuple[Any, ...]] = {**_CLAMPS, "TANH": (Tanh(), ()), "NONE": (None, ())}
    return dict(zip(("activation", "bounds"), known(choices.get(n[FUSED]), f"the activation {n[FUSED]}"), strict=True))


@tflite.emits(Activated)
def _emit_activated(b: Builder, op: Activated, *operands: Value | None) -> Value:
    name = known(next((n for n, pair in _CLAMPS.items() if pair == (op.activation, op.bounds)), None), "its fused form")
    result = b(op.op, *operands)
    node = result.node
    is_new = not node.alive and result not in operands
    require(is_new and node.op_type in _APPLY_IT.split() and FUSED not in node.attrs, "it has no fused activation")
    node.attrs = {**node.attrs, FUSED: name}
    node.forget()
    return result
