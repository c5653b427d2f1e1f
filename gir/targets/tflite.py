"""What LiteRT's builtin kernels accept. `tests/targets/test_tflite_kernels.py` puts every row to the runtime."""

from __future__ import annotations

from itertools import islice

from gir.ir.node import Node
from gir.ir.traversal import reach
from gir.targets.kernels import Kernels

kernels = Kernels("LiteRT")

_MAX_SEARCHED = 64
_INDICES = "float32 int32 int64"
# The element types of the data, where that is not quantized.
_TYPES = {
    """CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED BATCH_MATMUL AVERAGE_POOL_2D MAX_POOL_2D SOFTMAX LOG_SOFTMAX RELU RELU6
        RELU_N1_TO_1 RELU_0_TO_1 LEAKY_RELU PRELU ELU GELU HARD_SWISH LOGISTIC TANH EXP LOG SQRT RSQRT SQUARE SIN COS
        ATAN2 CEIL FLOOR ROUND""": "float32",
    "DIV POW ABS SIGN SQUARED_DIFFERENCE FLOOR_DIV ARG_MAX ARG_MIN": "float32 int32",
    """ADD SUB MUL NEG FLOOR_MOD MAXIMUM MINIMUM LESS LESS_EQUAL GREATER GREATER_EQUAL SUM REDUCE_PROD REDUCE_MAX
        REDUCE_MIN MEAN SPLIT SPLIT_V PACK PAD PADV2 DEPTH_TO_SPACE SPACE_TO_DEPTH""": _INDICES,
    "EQUAL NOT_EQUAL FILL TILE SELECT_V2": f"{_INDICES} bool",
    "UNPACK": "float32 int32 bool",
    "CONCATENATION GATHER SLICE STRIDED_SLICE TRANSPOSE BROADCAST_TO CAST": f"{_INDICES} bool int8 uint8 int16",
    "LOGICAL_AND LOGICAL_OR LOGICAL_NOT REDUCE_ANY REDUCE_ALL": "bool",
    "BITWISE_XOR": "int32",
    "DEQUANTIZE": "float16",
}
_RANKS = {
    "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL LOGICAL_AND LOGICAL_OR BITWISE_XOR": 4,
    "POW FLOOR_DIV FLOOR_MOD PRELU SQUARED_DIFFERENCE": 4,
    "DIV MAXIMUM MINIMUM SELECT_V2 BATCH_MATMUL SLICE STRIDED_SLICE PAD PADV2": 5,
    "ADD SUB MUL TRANSPOSE": 6,
    "BROADCAST_TO": 8,
}
TYPES = {op_type: names.split() for op_types, names in _TYPES.items() for op_type in op_types.split()}
RANKS = {op_type: rank for op_types, rank in _RANKS.items() for op_type in op_types.split()}
DATA_AT = {"SPLIT": 1, "FILL": 1, "SELECT_V2": 1}  # Otherwise the data is the first input.


@kernels.refuses(" ".join(TYPES), "has no kernel for this element type")
def element_types(node: Node) -> bool:
    data = node.inputs[DATA_AT.get(node.op_type, 0)]
    if "input_quantization" in node.attrs:
        return node.op_type == "DEQUANTIZE" and data is not None and data.dtype.bits not in (8, 16)
    return data is not None and data.dtype.name not in TYPES[node.op_type]


@kernels.refuses(" ".join(RANKS), "has no kernel for so many axes")
def ranks(node: Node) -> bool:
    return any(value and len(value.shape or ()) > RANKS[node.op_type] for value in node.inputs)


@kernels.refuses("POW ATAN2", "needs operands of one type, and for ATAN2 of one shape")
def unlike_operands(node: Node) -> bool:
    x, y = (value.type for value in node.inputs if value)
    return x.dtype is not y.dtype or (node.op_type == "ATAN2" and x.shape != y.shape)


@kernels.is_fragile("RESHAPE")
def defers_a_flex_operator(node: Node) -> bool:
    """What follows a computed shape is prepared only when it runs, so the model allocates without the Flex delegate."""
    if all(value is None or value.tensor is not None for value in node.inputs[1:]):
        return False
    later = islice(reach([node], Node.successors), _MAX_SEARCHED)
    return any(other.domain and other.op_type.startswith("Flex") for other in later)
