"""ONNX Runtime's own operators on floats, and those withdrawn from the standard. They are read, and never written."""

from __future__ import annotations

from typing import Any

from gir.dialects.base import Reading, View
from gir.dialects.onnx.dialect import onnx
from gir.dialects.onnx.ops.convolution import read_convolution
from gir.dialects.onnx.ops.windows import auto_pad_is_reliable
from gir.errors import Decline, require
from gir.ir.node import Value
from gir.ops import elementwise as ops
from gir.ops.composed import chained
from gir.ops.convolution import Conv
from gir.ops.fused import NormalizedEmbedding, ResidualNorm, ScaledProduct
from gir.ops.linalg import Gemm, MatMul
from gir.ops.normalization import LayerNorm, RMSNorm
from gir.ops.runtime_axes import DynamicSlice

_PLAIN = (ops.Relu, ops.Tanh, ops.Sigmoid, ops.Softplus, ops.Softsign, ops.HardSwish)
_PARAMETRIC = (ops.Elu, ops.Selu, ops.LeakyRelu, ops.HardSigmoid, ops.ThresholdedRelu)
_ACTIVATIONS: dict[str, type[ops.Elementwise]] = {op.__name__: op for op in (*_PLAIN, *_PARAMETRIC)}


def padded_inputs(n: Reading, count: int) -> list[Any]:
    """So many inputs, with None for those left out. A node that has more is declined."""
    require(not any(n.inputs[count:]), f"gir does not model its inputs after the first {count}")
    return [n.get(position) for position in range(count)]


def require_unused(n: Reading, results: slice, what: str) -> None:
    require(not any(value.used for value in n.node.outputs[results]), f"gir does not model {what} that it gives")


def _numbers(n: Reading, *numbers: float) -> list[Value]:
    require(n[0].dtype.is_float, "its element type is not known")
    return [n.literal(number, n[0].dtype) for number in numbers]


# Elementwise

onnx.reads(ops.Gelu, "com.microsoft::Gelu")
onnx.reads(ops.Swish, "com.microsoft::QuickGelu", alpha="alpha")
onnx.reads(DynamicSlice, "DynamicSlice")
onnx.views("com.microsoft::BiasGelu")(lambda n: chained(n[0], (ops.Add(), n[1]), (ops.Gelu(),)))
onnx.views("Scale")(lambda n: chained(n[0], (ops.Mul(), *_numbers(n, n["scale"]))))


@onnx.views("Affine")
def _affine(n: Reading) -> View:
    scale, offset = _numbers(n, n.get("alpha", 1.0), n.get("beta", 0.0))
    return ops.MulAdd(), n[0], scale, offset


@onnx.views("com.microsoft::FastGelu")
def _fast_gelu(n: Reading) -> View:
    gelu = ops.Gelu(approximate=True)
    return (gelu, n[0]) if n.get(1) is None else chained(n[0], (ops.Add(), n[1]), (gelu,))


@onnx.views("ScaledTanh", "ParametricSoftplus")
def _scaled_activation(n: Reading) -> View:
    outer, inner = _numbers(n, n["alpha"], n["beta"])
    activation = ops.Tanh() if n.node.op_type == "ScaledTanh" else ops.Softplus()
    return chained(n[0], (ops.Mul(), inner), (activation,), (ops.Mul(), outer))


# Products and convolutions


def _activation(n: Reading, parameters: tuple[float | None, ...]) -> tuple[Any, ...] | None:
    if (name := n.get("activation")) is None:
        return None
    if name == "Clip" and len(parameters) == 2:
        return ops.Clip(), *_numbers(n, *(bound or 0.0 for bound in parameters))
    if name not in _ACTIVATIONS:
        raise Decline(f"gir does not model its activation {name}")
    op, given = _ACTIVATIONS[name], [parameter for parameter in parameters if parameter is not None]
    require(len(given) >= len(op.parameters), f"the parameters of its {name} are missing")
    return (op(*given[: len(op.parameters)]),)


@onnx.views("com.microsoft::FusedConv")
def _fused_conv(n: Reading) -> View:
    conv = Conv(**read_convolution(n, n[1]))
    reliable = not isinstance(conv.padding, str) or auto_pad_is_reliable(conv, conv.kernel_of(n[1]), 1)
    require(reliable, "the runtimes disagree on its padding")
    activation = _activation(n, n.get("activation_params", ()))
    return chained(n[0], (conv, n[1], n.get(2)), n.get(3) and (ops.Add(), n[3]), activation)


@onnx.views("com.microsoft::FusedGemm")
def _fused_gemm(n: Reading) -> View:
    gemm = Gemm(bool(n["transA"]), bool(n["transB"]), n["alpha"], n["beta"])
    parameters = tuple(n.get(f"activation_{name}") for name in ("alpha", "beta", "gamma"))
    return chained(n[0], (gemm, n[1], n.get(2)), _activation(n, parameters))


@onnx.views("com.microsoft::FusedMatMul", "com.microsoft::TransposeMatMul")
def _fused_matmul(n: Reading) -> View:
    transposes = (bool(n[name] and x.rank > 1) for name, x in zip(("transA", "transB"), n.inputs, strict=True))
    rows_first = bool(n.get("transBatchA")), bool(n.get("transBatchB"))
    return ScaledProduct(MatMul(*transposes), n["alpha"], rows_first), n[0], n[1]


# Normalizations


@onnx.views("SimplifiedLayerNormalization")
def _rms_norm(n: Reading) -> View:
    require(n[0].dtype is n[1].dtype, "it mixes element types")
    require_unused(n, slice(1, None), "the statistics")
    return chained(n[0], (RMSNorm(n["axis"], n["epsilon"]), n[1]))


@onnx.views("com.microsoft::SkipLayerNormalization")
def _skip_layer_norm(n: Reading) -> View:
    x, skip, scale, offset, bias = padded_inputs(n, 5)
    require_unused(n, slice(1, 3), "the statistics")
    return ResidualNorm(LayerNorm(-1, n["epsilon"])), x, skip, bias, scale, offset


@onnx.views("com.microsoft::SkipSimplifiedLayerNormalization")
def _skip_rms_norm(n: Reading) -> View:
    x, skip, scale, bias = padded_inputs(n, 4)
    require_unused(n, slice(1, 3), "the statistics")
    return ResidualNorm(RMSNorm(-1, n["epsilon"])), x, skip, bias, scale


@onnx.views("com.microsoft::EmbedLayerNormalization")
def _embed_layer_norm(n: Reading) -> View:
    n.ignore("mask_index_type")
    require((n.get(1) is None) == (n.get(4) is None), "it has segments without their embeddings, or the reverse")
    return NormalizedEmbedding(LayerNorm(-1, n["epsilon"])), *padded_inputs(n, 9)
