"""Integer arithmetic in ONNX: as ONNX Runtime runs it on a CPU, and as TensorRT reads it.

The CPU's times were fitted to one core of an AMD Zen 5. `tests/targets/test_integers.py` puts the other facts to the
runtime.
"""

from __future__ import annotations

import math

from gir import dtypes
from gir.ir.node import Node
from gir.ops import elementwise as ops
from gir.ops.movement import Movement
from gir.ops.normalization import TrailingNorm
from gir.ops.pooling import MaxPool
from gir.ops.quantization import Dequantize, Quantize
from gir.ops.reduction import ReduceMean
from gir.targets.devices import Profile
from gir.targets.integers import Form, Scheme, Work

_VNNI_SPEEDUP = 3.8
_BYTE_TIME = 2.7  # To read one byte of a weight.
_LANES = 16  # Kernels compute this many output channels at once.
_PATCH_ROW_TIME = 1500  # The least that an integer convolution spends on one row of one window.
_POOL_TAP_TIME = 450
_DEPTHWISE_SLOWDOWN = {Form.FLOAT: 2.0, Form.INTEGER: 2.8}

# For each element: in float, where most of these merge into a convolution, and in the kernel that QDQ becomes.
_FOLLOWERS = {
    "Add": (15, 25),
    "Mul": (25, 50),
    "Sigmoid": (25, 60),
    "LeakyRelu": (10, 60),
    "Concat": (45, 15),
    "MaxPool": (45, 15),
    "GlobalAveragePool": (20, 10),
}


def scheme(profile: Profile | None) -> Scheme:
    """With no profile, the result must be right on every CPU, and is planned for the speeds of a current one."""
    if profile is None:
        return OnnxRuntimeCpu(_VNNI_SPEEDUP, saturates=True)
    speedup = profile.rate(dtypes.int8, matrix=True) / profile.rate(dtypes.float32, matrix=True)
    return OnnxRuntimeCpu(speedup, profile.int8_saturates) if profile.kind == "cpu" else TensorRT(speedup, profile)


class OnnxRuntimeCpu(Scheme):
    name = "ONNX Runtime on a CPU"
    activations = dtypes.uint8
    rounds_data_in_blocks = 32
    opsets = (13, 21)

    def __init__(self, speedup: float, saturates: bool) -> None:
        self.speedup, self.saturates = speedup, saturates

    def layer_times(self, work: Work) -> dict[Form, float]:
        if work.kind == "table":
            copying = self.node_time + work.rows * work.depth * self.element_time
            return {Form.FLOAT: copying, Form.WEIGHTS: 2 * copying, Form.NIBBLES: 4 * copying}
        times = self._convolution_times(work) if work.kind == "convolution" else self._product_times(work)
        return {form: self.node_time + time for form, time in (times | {Form.STORED: times[Form.FLOAT]}).items()}

    def _product_times(self, work: Work) -> dict[Form, float]:
        read, written, byte = work.rows * work.depth, work.rows * work.width, work.weights * _BYTE_TIME
        unfused = 2.5 * self.node_time  # In float, the bias and the activation are part of the product.
        static = work.flops / self.speedup + byte + 20 * (read + written) + unfused
        dynamic = static + 15 * read
        widening = 0.7 * work.flops + 150 * (read + written) + unfused
        return {
            Form.FLOAT: work.flops + 4 * byte,
            Form.WEIGHTS: widening + 1.2 * byte,
            Form.NIBBLES: 1.15 * widening + byte,
            Form.ROWS: dynamic + (2 * read + written) * self.element_time + 5 * self.node_time,
            Form.DYNAMIC: dynamic,
            Form.STATIC: static + 8 * read + 20 * written + self.node_time,  # Its bias is often a pass of its own.
        }

    def _convolution_times(self, work: Work) -> dict[Form, float]:
        if _is_depthwise(work):
            return {form: work.flops * slowdown for form, slowdown in _DEPTHWISE_SLOWDOWN.items()}
        flops, byte = work.flops * -(-work.width // _LANES) * _LANES / work.width, work.weights * _BYTE_TIME
        patch_rows = work.rows * work.groups * math.prod(work.kernel[:-1]) * (math.prod(work.kernel) > 1)
        return {
            Form.FLOAT: flops + 4 * byte,
            Form.INTEGER: max(flops / self.speedup, patch_rows * _PATCH_ROW_TIME) + byte,
        }

    def other_times(self, node: Node, elements: float) -> dict[Form, float]:
        if node.op_type not in _FOLLOWERS or any(x and x.tensor is not None for x in node.operands):
            return super().other_times(node, elements)
        times = zip((Form.FLOAT, Form.INTEGER), _FOLLOWERS[node.op_type], strict=True)
        return {form: self.node_time + elements * time for form, time in times}

    def pair_limit(self, work: Work) -> int | None:
        """Without VNNI, two products of uint8 by int8 are added in 16 bits, which hold 255 * 128."""
        return 128 if self.saturates and not _is_depthwise(work) else None

    def entry_time(self, node: Node) -> float:
        """Its integer pool is fast only with channels last, which only a convolution before it brings about."""
        return (
            _POOL_TAP_TIME * math.prod(node.op.kernel) / math.prod(node.op.strides)
            if isinstance(node.op, MaxPool)
            else 0
        )

    def would_quantize_after(self, node: Node) -> bool:
        """It rounds a layer's weights with one scale, moves a Dequantize up to a layer, and merges two ranges."""
        return node.op.is_layer or isinstance(node.op, Movement | MaxPool | Quantize)

    def would_quantize_before(self, node: Node) -> bool:
        """It moves a Quantize back across these, and then has the slow pool of `entry_time`."""
        while isinstance(node.op, Movement) and node.operands[0].node.inputs:
            node = node.operands[0].node
        return isinstance(node.op, MaxPool)

    def would_misfuse(self, node: Node) -> bool:
        """Its SkipLayerNormalization takes several times as long as the two nodes. And it makes a Gemm of a MatMul and
        its float bias, for which it may dequantize the weights in every run."""
        if any(x.tensor is not None for x in node.operands):
            return any(
                x.node.op_type == "MatMul" and isinstance(x.node.operands[1].op, Dequantize) for x in node.operands
            )
        is_stream = all(x.shape is not None and x.rank == 3 for x in node.operands)
        return is_stream and any(isinstance(x.op, TrailingNorm | ReduceMean | ops.Pow) for x in node.output.consumers)


def _is_depthwise(work: Work) -> bool:
    return work.groups > 1 and work.width == 1 and work.depth == math.prod(work.kernel)


class TensorRT(Scheme):
    """Symmetric QDQ on each layer's data and weights. The builder decides which results stay integers."""

    name = "TensorRT"
    is_symmetric = True
    is_the_runtimes = integer_bias = pads_blocks = False
    opsets = (13, 21)

    def __init__(self, speedup: float, profile: Profile) -> None:
        self.speedup, self.byte_time = speedup, profile.rate(dtypes.float32, matrix=True) / profile.bandwidth
        self.element_time = 8 * self.byte_time

    def layer_times(self, work: Work) -> dict[Form, float]:
        if work.kind == "table":
            return dict.fromkeys((Form.FLOAT, Form.WEIGHTS), work.rows * work.depth * self.element_time)
        moving = work.rows * work.groups * (work.depth / math.prod(work.kernel) + work.width) * self.byte_time
        loading = work.weights * self.byte_time
        times = {
            Form.FLOAT: work.flops + 4 * (moving + loading),
            Form.STATIC: work.flops / self.speedup + 3 * moving + loading,
        }
        if work.kind == "product":
            times |= {Form.WEIGHTS: times[Form.FLOAT], Form.NIBBLES: times[Form.FLOAT]}
        return times
