"""What the schema does not say of the builtin operators: which options each has, and how many inputs and outputs."""

from __future__ import annotations

import re
from functools import cache
from typing import Any, NamedTuple

from gir.dialects.tflite.format import schema
from gir.dialects.tflite.format.schema import Field, Form, Table
from gir.errors import GirError
from gir.ir.node import INPUT

CUSTOM = "custom"  # The domain of custom and Flex operators.
UNKNOWN_PREFIX = "BUILTIN_"  # Then the code of an operator that is newer than the schema.

# In gir's own domain, what stands for a tensor that no operator writes.
CONSTANT = "Constant"
PACKED = "PackedConstant"  # Its bytes are not just its values: it is sparse, say, or quantized in blocks.
VARIABLE = "Variable"  # The state of a fused recurrent layer, which that changes in place.
UNWRITTEN = "Unwritten"
SOURCES = frozenset({INPUT, CONSTANT, PACKED, VARIABLE, UNWRITTEN})

IDENTITY = "Identity"  # TFLite has none. It is written as a RESHAPE.
NOTED = "_operator"  # The attribute with the operator's version, and the rest of its table.

STATEFUL = frozenset({"CALL_ONCE", "ASSIGN_VARIABLE", "HASHTABLE_IMPORT", "DELEGATE", "STABLEHLO_CUSTOM_CALL"})
# The inputs that a fused recurrent layer changes in place.
STATE_AT = {
    **dict.fromkeys(("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", "SVDF"), (4,)),
    **dict.fromkeys(("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"), (18, 19)),
    "BIDIRECTIONAL_SEQUENCE_RNN": (4, 8),
    "BIDIRECTIONAL_SEQUENCE_LSTM": (35, 36, 37, 38),
}
GIVES_STATE = "gives_state"  # How many of such a layer's results are its last state. No file can say that.
READS_STATE = frozenset({"READ_VARIABLE", "HASHTABLE_FIND", "HASHTABLE_SIZE"})
RANDOM = frozenset({"RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"})
# Their kernels pass bytes of the first input on, or do not look at them, whatever its quantization.
PASS_BYTES = frozenset(
    [
        "Identity",
        "RESHAPE",
        "TRANSPOSE",
        "SQUEEZE",
        "EXPAND_DIMS",
        "BROADCAST_TO",
        "DEPTH_TO_SPACE",
        "SPACE_TO_DEPTH",
        "GATHER",
        "GATHER_ND",
        "MIRROR_PAD",
        "REVERSE_V2",
        "SLICE",
        "STRIDED_SLICE",
        "SPLIT_V",
        "TILE",
        "UNPACK",
    ]
)
IGNORE_LEVELS = frozenset({"SHAPE", "RANK", "IF", "WHILE"})

# Most operators' options are named after them.
_SHARED_OPTIONS = {
    "Pool2D": "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D",
    "Reducer": "MEAN SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL",
    "MaximumMinimum": "MAXIMUM MINIMUM",
    "L2Norm": "L2_NORMALIZATION",
    "SequenceRNN": "UNIDIRECTIONAL_SEQUENCE_RNN",
    "Conv3D": "CONV_3D_TRANSPOSE",
    "Random": " ".join(RANDOM),
}
_SUBGRAPH_FIELD = re.compile(r"(\w+)_subgraph_ind(?:ex|ices)|(subgraph|called_computations)")

# The least and the most inputs, and the outputs, of the operators that gir reads. `*` is any number.
_ARITIES = {
    "1 1 1": """ABS AVERAGE_POOL_2D BITCAST BUCKETIZE CAST CEIL COMPLEX_ABS COS DENSIFY DEPTH_TO_SPACE DEQUANTIZE ELU
        FAKE_QUANT FLOOR GELU HARD_SWISH IMAG L2_NORMALIZATION L2_POOL_2D LEAKY_RELU LOCAL_RESPONSE_NORMALIZATION LOG
        LOGICAL_NOT LOGISTIC LOG_SOFTMAX MATRIX_DIAG MAX_POOL_2D NEG QUANTIZE RANK READ_VARIABLE REAL RELU RELU6
        RELU_0_TO_1 RELU_N1_TO_1 ROUND RSQRT SHAPE SIGN SIN SOFTMAX SPACE_TO_DEPTH SQRT SQUARE SQUEEZE TANH WHERE
        EXP HASHTABLE_SIZE ZEROS_LIKE RANDOM_UNIFORM RANDOM_STANDARD_NORMAL Identity""",
    "2 2 1": """ADD ARG_MAX ARG_MIN ATAN2 BATCH_MATMUL BITWISE_XOR BROADCAST_ARGS BROADCAST_TO CUMSUM DIV FILL
        EQUAL EXPAND_DIMS FLOOR_DIV FLOOR_MOD GATHER GATHER_ND GREATER GREATER_EQUAL LESS LESS_EQUAL LOGICAL_AND
        LOGICAL_OR MATRIX_SET_DIAG MAXIMUM MEAN MINIMUM MIRROR_PAD MUL NOT_EQUAL POW PRELU REDUCE_ALL REDUCE_ANY
        REDUCE_MAX REDUCE_MIN REDUCE_PROD RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_SEQUENCE REVERSE_V2
        RFFT2D RIGHT_SHIFT SEGMENT_SUM SQUARED_DIFFERENCE SUB SUM TILE TRANSPOSE
        EMBEDDING_LOOKUP STABLEHLO_ADD STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_MINIMUM""",
    "3 3 1": """BATCH_TO_SPACE_ND DYNAMIC_UPDATE_SLICE RANGE SCATTER_ND SELECT SELECT_V2 SLICE SPACE_TO_BATCH_ND
        HASHTABLE_FIND UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM""",
    "4 4 1": "ONE_HOT SPARSE_TO_DENSE STRIDED_SLICE",
    "0 0 1": "VAR_HANDLE HASHTABLE",
    "1 1 *": "UNPACK",
    "2 2 0": "ASSIGN_VARIABLE",
    "3 3 0": "HASHTABLE_IMPORT",
    "1 2 1": "RESHAPE",
    "2 3 1": "CONV_2D CONV_3D DEPTHWISE_CONV_2D FULLY_CONNECTED PAD PADV2",
    "3 4 1": "CONV_3D_TRANSPOSE TRANSPOSE_CONV",
    "3 5 1": "SVDF",
    "5 5 1": "RNN UNIDIRECTIONAL_SEQUENCE_RNN",
    "1 24 1": "UNIDIRECTIONAL_SEQUENCE_LSTM",
    "1 24 *": "LSTM",
    "9 12 *": "BIDIRECTIONAL_SEQUENCE_RNN",
    "1 48 *": "BIDIRECTIONAL_SEQUENCE_LSTM",
    "1 * 1": "ADD_N CONCATENATION PACK",
    "1 * *": "IF WHILE",
    "1 1 2": "UNIQUE",
    "2 2 2": "TOPK_V2",
    "5 5 2": "NON_MAX_SUPPRESSION_V4",
    "6 6 3": "NON_MAX_SUPPRESSION_V5",
    "2 2 *": "SPLIT",
    "3 3 *": "SPLIT_V",
}
_ARITY_OF = {op_type: arity for arity, op_types in _ARITIES.items() for op_type in op_types.split()}


class Code(NamedTuple):
    op_type: str
    domain: str = ""
    version: int = 1


def read_code(table: Table) -> Code:
    """The old field has one byte, and the new one is missing from old files."""
    number = max(table.get("deprecated_builtin_code", 0), table.get("builtin_code", 0))
    name = schema.enumeration("BuiltinOperator").members.get(number, f"{UNKNOWN_PREFIX}{number}")
    version = table.get("version", 1)
    return Code(table.get("custom_code", ""), CUSTOM, version) if name == "CUSTOM" else Code(name, "", version)


def write_code(code: Code) -> Table:
    numbers = schema.enumeration("BuiltinOperator").codes
    number = numbers.get("CUSTOM" if code.domain else code.op_type)
    if number is None:
        if not (digits := code.op_type.removeprefix(UNKNOWN_PREFIX)).isdecimal():
            raise GirError(f"TFLite has no operator {code.op_type!r}; a custom one is in the domain {CUSTOM!r}")
        number = int(digits)
    table = {
        "deprecated_builtin_code": min(number, numbers["PLACEHOLDER_FOR_GREATER_OP_CODES"]),
        "builtin_code": number,
    }
    return table | {"version": code.version} | ({"custom_code": code.op_type} if code.domain else {})


class Builtin(NamedTuple):
    code: int
    union: str  # The operator's field for its options.
    options: str  # Their table, if it has one.
    fields: dict[str, Field]  # By the attribute that holds each.
    defaults: dict[str, Any]
    subgraphs: frozenset[str]  # The attributes that name functions.
    least: int
    most: int | None
    outputs: int | None


@cache
def builtin(op_type: str) -> Builtin | None:
    code = schema.enumeration("BuiltinOperator").codes.get(op_type, -1 if op_type == IDENTITY else None)
    if code is None:
        return None
    shared = (table for table, op_types in _SHARED_OPTIONS.items() if op_type in op_types.split())
    union, options = _option_tables().get(f"{next(shared, op_type.replace('_', ''))}Options".lower(), ("", ""))
    fields = {_attribute(field.name): field for field in schema.layout(options).fields.values()}
    defaults = {name: field.default for name, field in fields.items() if field.form is Form.SCALAR}
    subgraphs = frozenset(name for name, field in fields.items() if _SUBGRAPH_FIELD.fullmatch(field.name))
    least, most, outputs = (None if word == "*" else int(word) for word in _ARITY_OF.get(op_type, "0 * *").split())
    return Builtin(code, union, options, fields, defaults, subgraphs, least or 0, most, outputs)


@cache
def _option_tables() -> dict[str, tuple[str, str]]:
    unions = (field for field in schema.layout("Operator").fields.values() if field.enumeration)
    return {table.lower(): (union.name, table) for union in unions for table in schema.enumeration(union.item).codes}


def _attribute(field: str) -> str:
    """A subgraph's index becomes a reference to a function, under the name that other dialects have for it."""
    if (found := _SUBGRAPH_FIELD.fullmatch(field)) is None:
        return field
    role = found[1] or found[2]
    return f"{role}_branch" if role in ("then", "else") else role
