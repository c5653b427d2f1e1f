"""ONNX Runtime's own operators on quantized tensors. They are read, and never written."""

from __future__ import annotations

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.onnx.dialect import onnx
from gir.dialects.onnx.ops.runtime_layers import padded_inputs
from gir.dialects.onnx.ops.windows import auto_pad_is_reliable, read_window
from gir.errors import require
from gir.ir.node import Value
from gir.ops import elementwise as ops
from gir.ops import quantized_layers as layers
from gir.ops.composed import chained
from gir.ops.indexing import Concat
from gir.ops.linalg import MatMul
from gir.ops.normalization import Softmax
from gir.ops.packed_weights import PackedGather, PackedMatMul
from gir.ops.pooling import AveragePool
from gir.ops.quantization import Dequantize, Quantize

_INT8_ACCURACY = 4


@onnx.views("com.microsoft::QuantizeLinear", "com.microsoft::DequantizeLinear")
def _linear(n: Reading) -> View:
    x, scale, zero = padded_inputs(n, 3)
    if n.node.op_type == "DequantizeLinear":
        return chained(x, (Dequantize(scale.dtype, n.get("axis", 1)), scale, zero))
    return chained(x, (Quantize(zero.dtype if zero else dtypes.uint8, n.get("axis", 1)), scale, zero))


def _results_first(n: Reading, count: int) -> list[Value | None]:
    *operands, scale, zero = padded_inputs(n, count)
    return [scale, zero, *operands]


@onnx.views("com.microsoft::QLinearAdd", "com.microsoft::QLinearMul")
def _binary(n: Reading) -> View:
    op = ops.Add() if n.node.op_type == "QLinearAdd" else ops.Mul()
    return layers.Requantized(op, n[0].dtype, shifts_first=True), *_results_first(n, 8)


@onnx.views("com.microsoft::QLinearSigmoid", "com.microsoft::QLinearLeakyRelu")
def _activation(n: Reading) -> View:
    op = ops.Sigmoid() if n.node.op_type == "QLinearSigmoid" else ops.LeakyRelu(n["alpha"])
    return layers.Requantized(op, n[0].dtype), *_results_first(n, 5)


@onnx.views("com.microsoft::QLinearConcat")
def _concat(n: Reading) -> View:
    require(len(n.inputs) % 3 == 2, "its inputs do not come in threes")
    return layers.Requantized(Concat(n["axis"]), n[2].dtype), *n.inputs


@onnx.views("com.microsoft::QLinearWhere")
def _where(n: Reading) -> View:
    return layers.Requantized(ops.Where(), n[1].dtype, plain=1), *_results_first(n, 9)


@onnx.views("com.microsoft::QLinearSoftmax")
def _softmax(n: Reading) -> View:
    return layers.QuantizedSoftmax(Softmax(n["axis"], flattens=n["opset"] < 13)), *padded_inputs(n, 5)


@onnx.views("com.microsoft::QLinearGlobalAveragePool")
def _global_pool(n: Reading) -> View:
    require(n[0].rank > 2, "its data has no spatial axes")
    first = 1 if n["channels_last"] else 2
    return layers.QuantizedMean(tuple(range(first, first + n[0].rank - 2))), *n.inputs


@onnx.views("com.microsoft::QLinearAveragePool")
def _average_pool(n: Reading) -> View:
    x, x_scale, x_zero, scale, zero = padded_inputs(n, 5)
    kernel = n["kernel_shape"]
    window = read_window(n, len(kernel))
    window["channels_last"] = bool(n["channels_last"])
    pool = AveragePool(**window, kernel=kernel, truncates=True, counts_padding=bool(n["count_include_pad"]))
    if isinstance(pool.padding, str):
        require(auto_pad_is_reliable(pool, kernel, 1), "the runtimes disagree on its padding")
    else:
        pool = pool.replace(ceil_mode=bool(n["ceil_mode"]))
        require(not (pool.ceil_mode and pool.counts_padding), "the runtimes disagree on what it counts")
    if pool.space_of(x) == kernel and not pool.padded:  # The kernel hands this case to that of the global pool.
        zeros = (given or n.literal(0, x.dtype) for given in (x_zero, zero))
        return layers.QuantizedMean(pool.spatial_axes(x.rank)), x, x_scale, next(zeros), scale, next(zeros)
    return layers.Requantized(pool, x.dtype, shifts_first=True), scale, zero, x, x_scale, x_zero


@onnx.views("com.microsoft::QGemm")
def _gemm(n: Reading) -> View:
    require((n.get(7) is None) == (n.get(8) is None), "its result has only one of a scale and a zero point")
    return layers.ScaledIntegerProduct(MatMul(bool(n["transA"]), bool(n["transB"])), n["alpha"]), *padded_inputs(n, 9)


@onnx.views("com.microsoft::MatMulIntegerToFloat")
def _product_to_float(n: Reading) -> View:
    x, w, x_scale, w_scale, x_zero, w_zero, bias = padded_inputs(n, 7)
    require(x_zero is None or x_zero.shape in ((), (1,)), "its data has several zero points")
    return chained(x, (layers.ScaledIntegerProduct(), x_scale, x_zero, w, w_scale, w_zero), bias and (ops.Add(), bias))


@onnx.views("com.microsoft::DynamicQuantizeMatMul")
def _dynamic_product(n: Reading) -> View:
    x, *weights, bias = padded_inputs(n, 5)
    return chained(x, (layers.DynamicIntegerProduct(), *weights), bias and (ops.Add(), bias))


@onnx.views("com.microsoft::MatMulNBits")
def _packed_product(n: Reading) -> View:
    _, w, _, zero, groups, _ = operands = padded_inputs(n, 6)
    require(n["bits"] in (2, 4, 8) and w.dtype is dtypes.uint8, "its weights do not fill whole bytes")
    require(min(n["K"], n["N"], n["block_size"]) > 0 and 0 not in (w.shape or ()), "its weights are empty")
    require(not (groups and zero and zero.dtype.is_integer), "ONNX Runtime ignores its zero points, as it has a g_idx")
    # Where the runtime has no kernel for 8-bit data, it computes in floats whatever is asked for.
    is_plain = w.tensor is not None and not groups and not (zero and zero.dtype.is_float)
    least, most = (32, 128) if n["bits"] == 2 else (16, 256)
    rounds = n["accuracy_level"] == _INT8_ACCURACY and is_plain and least <= n["block_size"] <= most
    return PackedMatMul(n["K"], n["N"], n["bits"], n["block_size"], rounds), *operands


@onnx.views("com.microsoft::GatherBlockQuantized")
def _packed_gather(n: Reading) -> View:
    table, *_ = operands = padded_inputs(n, 4)
    require(table.dtype.is_integer and n["bits"] in (2, 4, 8) and n["block_size"] > 0, "its table is not of integers")
    require(table.type.static_shape and n[2].type.static_shape, "the shape of its table is not known")
    return PackedGather(n["gather_axis"], n["quantize_axis"], n["bits"], n["block_size"]), *operands
