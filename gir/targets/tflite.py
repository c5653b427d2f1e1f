"""What LiteRT's builtin kernels accept. `tests/targets/test_tflite_kernels.py` puts every row to the runtime."""

from __future__ import annotations

from itertools import islice

from gir import sizes
from gir.ir.node import Node, Value
from gir.ir.traversal import reach
from gir.sizes import Dim
from gir.targets.kernels import Kernels, operand, sizes_at

kernels = Kernels("LiteRT")
kernels.has_lists, kernels.infers_untaken_branches = False, True
kernels.plans_ahead, kernels.takes_defaults = True, False
kernels.saturates_sums = kernels.fuses_by_option = True

_MAX_SEARCHED = 64
_WIDE = "float32 int32 int64"
_ANY = f"{_WIDE} bool int8 uint8 int16"
# The element types of the data, where that is not quantized. Both tables are those of releases that are some years old.
_TYPES = {
    """CONV_2D DEPTHWISE_CONV_2D CONV_3D TRANSPOSE_CONV CONV_3D_TRANSPOSE FULLY_CONNECTED BATCH_MATMUL AVERAGE_POOL_2D
        MAX_POOL_2D RESIZE_BILINEAR LOCAL_RESPONSE_NORMALIZATION SOFTMAX LOG_SOFTMAX MULTINOMIAL RELU RELU6 RELU_N1_TO_1
        RELU_0_TO_1 LEAKY_RELU PRELU ELU GELU HARD_SWISH LOGISTIC TANH EXP LOG SQRT RSQRT SQUARE SIN COS ATAN2 CEIL
        FLOOR ROUND""": "float32",
    """DIV POW ABS SIGN SQUARED_DIFFERENCE FLOOR_DIV ARG_MAX ARG_MIN UNSORTED_SEGMENT_SUM UNSORTED_SEGMENT_PROD
        UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN""": "float32 int32",
    """ADD SUB MUL NEG FLOOR_MOD MAXIMUM MINIMUM LESS LESS_EQUAL GREATER GREATER_EQUAL SUM REDUCE_PROD REDUCE_MAX
        REDUCE_MIN MEAN CUMSUM TOPK_V2 SPLIT SPLIT_V PACK PAD PADV2 MIRROR_PAD DEPTH_TO_SPACE SPACE_TO_DEPTH
        SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND SCATTER_ND RANGE REVERSE_SEQUENCE UNIQUE""": _WIDE,
    "SELECT_V2 ONE_HOT WHERE": f"{_WIDE} bool",
    "EQUAL NOT_EQUAL FILL TILE": f"{_WIDE} bool string",
    "UNPACK": "float32 int32 bool",
    "RESIZE_NEAREST_NEIGHBOR": "float32 int16",
    "CONCATENATION TRANSPOSE BROADCAST_TO": _ANY,
    "GATHER GATHER_ND SLICE STRIDED_SLICE": f"{_ANY} string",
    "CAST": f"{_ANY} uint16 uint32 float16 bfloat16 float64 complex64",
    "LOGICAL_AND LOGICAL_OR LOGICAL_NOT REDUCE_ANY REDUCE_ALL": "bool",
    "BITWISE_XOR RIGHT_SHIFT": "int32 uint32 int16 uint16 int8 uint8",
    "DEQUANTIZE": "float16",
}
_RANKS = {
    "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL LOGICAL_AND LOGICAL_OR BITWISE_XOR RIGHT_SHIFT": 4,
    "POW FLOOR_DIV FLOOR_MOD PRELU SQUARED_DIFFERENCE": 4,
    "DIV MAXIMUM MINIMUM SELECT_V2 BATCH_MATMUL SLICE STRIDED_SLICE PAD PADV2": 5,
    "ADD SUB MUL TRANSPOSE": 6,
    "BROADCAST_TO": 8,
}
# The inputs whose values settle the size of the result.
_SIZING = {
    "WHERE UNIQUE RANGE": slice(None),
    "FILL": slice(1),
    "SUM MEAN REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL PAD PADV2 MIRROR_PAD ONE_HOT": slice(1, 2),
    """RESHAPE SLICE STRIDED_SLICE SPLIT_V TILE BROADCAST_TO TOPK_V2 UNSORTED_SEGMENT_SUM UNSORTED_SEGMENT_PROD
        UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND""": slice(1, None),
    "SCATTER_ND": slice(2, None),
}
_SIZED_BY = {op_type: inputs for op_types, inputs in _SIZING.items() for op_type in op_types.split()}
TYPES = {op_type: names.split() for op_types, names in _TYPES.items() for op_type in op_types.split()}
RANKS = {op_type: rank for op_types, rank in _RANKS.items() for op_type in op_types.split()}
# Otherwise the data is the first input.
DATA_AT = {
    "SPLIT": 1,
    "FILL": 1,
    "SELECT_V2": 1,
    "SCATTER_ND": 1,
    "ONE_HOT": 2,
    "TRANSPOSE_CONV": 2,
    "CONV_3D_TRANSPOSE": 2,
}


@kernels.refuses(" ".join(TYPES), "has no kernel for this element type")
def element_types(node: Node) -> bool:
    data = node.inputs[DATA_AT.get(node.op_type, 0)]
    if "input_quantization" in node.attrs:
        return node.op_type == "DEQUANTIZE" and data is not None and data.dtype.bits not in (8, 16)
    return data is not None and data.dtype.name not in TYPES[node.op_type]


@kernels.refuses("CAST", "has no cast to this element type")
def result_of_cast(node: Node) -> bool:
    return node.output.dtype.name not in TYPES["CAST"]


@kernels.refuses(" ".join(RANKS), "has no kernel for so many axes")
def ranks(node: Node) -> bool:
    return any(value and len(value.shape or ()) > RANKS[node.op_type] for value in node.inputs)


@kernels.refuses("POW ATAN2", "needs operands of one type, and for ATAN2 of one shape")
def unlike_operands(node: Node) -> bool:
    x, y = (value.type for value in node.inputs if value)
    return x.dtype is not y.dtype or (node.op_type == "ATAN2" and x.shape != y.shape)


@kernels.refuses("GATHER", "gathers text only from a vector")
def gather_of_text(node: Node) -> bool:
    return operand(node).dtype.name == "string" and len(operand(node).shape or ()) != 1


@kernels.deviates("FLOOR_DIV", "stops where a float is divided by zero")
def floor_of_division_by_zero(node: Node) -> bool:
    divisor = operand(node, 1)
    return divisor.dtype.is_float and (divisor.tensor is None or not divisor.array().all())


@kernels.deviates("RSQRT", "gives NaN for a zero under XNNPACK")
def reciprocal_root_of_zero(node: Node) -> bool:
    """Normalizations keep the kernel: they add a small constant first, or take it as the least."""
    x = operand(node)
    beside = x.node.inputs if x.node.op_type in ("ADD", "MAXIMUM") else ()
    return x.dtype.is_float and not any(y and y.tensor is not None and (y.array() > 0).all() for y in beside)


@kernels.is_misoptimized_as_output(" ".join(_SIZED_BY))
def empty_and_sized_while_running(node: Node) -> bool:
    """Python's interpreter cannot return such a tensor. It can return a copy, whose size is known beforehand."""
    if all(x is None or x.tensor is not None or _has_plain_sizes(x) for x in node.inputs[_SIZED_BY[node.op_type]]):
        return False
    return any(x.shape is None or not sizes.differ(sizes.product(x.shape), 0) for x in node.outputs)


def _has_plain_sizes(x: Value) -> bool:
    """Whether it only repeats the sizes of tensors, which LiteRT reads before it runs."""
    free = [] if x.symbolic is None else [dim for dim in x.exact_entries() if isinstance(dim, sizes.Size)]
    return bool(free) and all(sizes.symbols(dim) == {dim} and sizes.is_made_of_sizes(dim) for dim in free)


@kernels.needs_elements("UNPACK", is_shortcut=True)
def unpacked_elements(node: Node) -> tuple[Dim, ...]:
    return sizes_at(node, 0, slice(None))


@kernels.is_misoptimized_as_output("DEQUANTIZE")
def dequantized_weights(node: Node) -> bool:
    """XNNPACK keeps those to itself."""
    return operand(node).tensor is not None


@kernels.is_fragile("RESHAPE")
def defers_a_flex_operator(node: Node) -> bool:
    """What follows a computed shape is prepared only when it runs, so the model allocates without the Flex delegate."""
    if all(value is None or value.tensor is not None for value in node.inputs[1:]):
        return False
    later = islice(reach([node], Node.successors), _MAX_SEARCHED)
    return any(other.domain and other.op_type.startswith("Flex") for other in later)
