"""The version of each operator that a runtime must have, which follows from the types and options that it is given."""

from __future__ import annotations

from collections.abc import Callable

from gir.dialects.tflite.format.operators import PACKED
from gir.dialects.tflite.format.tensors import INPUT_LEVELS, OUTPUT_LEVELS, levels_at
from gir.ir.node import Node


class _Use:
    """What a version can depend on."""

    def __init__(self, node: Node) -> None:
        self.node, self.option = node, node.attrs.get
        self.types = [value.dtype.name if value else "" for value in (*node.inputs, None, None, None)]
        self.result = node.outputs[0].dtype.name if node.outputs else ""
        self.is_quantized = INPUT_LEVELS in node.attrs

    def rank(self, position: int = 0) -> int:
        value = self.node.inputs[position]
        return len(value.shape or ()) if value else 0

    def is_hybrid(self, weights: int = 1) -> bool:
        return self.types[0] == "float32" and self.types[weights] == "int8"

    def by_channel(self, position: int = 1, attr: str = INPUT_LEVELS) -> bool:
        levels = levels_at(self.node, attr, position)
        return levels is not None and levels.scale.size > 1

    def broadcasts_widely(self) -> bool:
        return len({value.shape for value in self.node.inputs if value}) > 1 and max(self.rank(0), self.rank(1)) > 4

    def has_groups(self) -> bool:
        sizes = [value.shape[-1] for value in self.node.inputs[:2] if value and value.shape]
        return len({size for size in sizes if isinstance(size, int)}) > 1

    def has_bias_type(self) -> bool:
        return self.result == "int16" and "quantized_bias_type" in self.node.attrs

    def has_sparse_weights(self) -> bool:
        weights = self.node.inputs[1]
        return weights is not None and weights.node.op_type == PACKED

    def rescales_up(self) -> bool:
        places = (INPUT_LEVELS, 0), (INPUT_LEVELS, 1), (OUTPUT_LEVELS, 0)
        scales = [
            levels.scale.numpy()[0] for at in places if (levels := levels_at(self.node, *at)) and levels.scale.size
        ]
        return len(scales) == 3 and bool(scales[0] * scales[1] >= scales[2])


# The version that the type of the data asks for, which is the first input unless `_DATA_AT` says otherwise.
_BY_TYPE = {
    """SPACE_TO_DEPTH DEPTH_TO_SPACE SPLIT_V SUM LOG_SOFTMAX GREATER LESS_EQUAL SQUARED_DIFFERENCE L2_NORMALIZATION
        SELECT""": "int8=2",
    """MAX_POOL_2D AVERAGE_POOL_2D TANH LOGISTIC SOFTMAX MEAN MIRROR_PAD REDUCE_MAX REDUCE_MIN RELU6 RSQRT LESS
        GREATER_EQUAL BATCH_MATMUL TOPK_V2""": "int8=2 int16=3",
    "MAXIMUM MINIMUM RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND": "int8=2 int16=4",
    "EXP LOG REDUCE_PROD SQRT FLOOR_MOD": "int8=2 int16=2",
    "CONV_2D DEPTHWISE_CONV_2D SVDF": "int8=3",
    "FULLY_CONNECTED": "int8=4",
    "ADD": "int8=2 int64=4 float16=6",
    "SUB": "int8=2 int64=4",
    "MUL": "int8=2 int16=4 int64=5 complex64=6 uint32=7 float16=8",
    "ABS": "int8=2 uint8=2 int16=3 int32=5",
    "RELU": "int8=2 uint8=2 int16=3",
    "GELU": "int8=2 uint8=2",
    "LEAKY_RELU": "int16=2",
    "SIGN": "int32=2",
    "FLOOR_DIV": "float32=2 int8=3 int16=3",
    "EQUAL": "int8=2 string=3 int16=5",
    "NOT_EQUAL": "int8=2 string=3 int16=4",
    "ARG_MAX ARG_MIN": "int8=2 bool=3",
    "GATHER": "int8=2 bool=3 int16=4 int4=7",
    "GATHER_ND": "string=2 int16=3 bool=5",
    "TRANSPOSE": "int8=2 bool=3 int16=5 int4=7 bfloat16=8",
    "SLICE": "int8=2 string=3 int16=4 uint32=6 int4=7",
    "STRIDED_SLICE": "int8=2 bool=3 string=5 uint32=7",
    "SPLIT": "int8=2 int32=3 int16=4",
    "PACK": "int8=2 int16=3 uint32=4",
    "UNPACK": "int8=2 uint8=2 bool=3 int16=4 float16=5 bfloat16=5",
    "CONCATENATION": "int8=2 int16=3 uint32=4 int4=5",
    "PAD PADV2": "int8=2 int16=3 bool=5",
    "REVERSE_V2": "bool=2 int8=3",
    "TILE": "string=2 int8=3",
    "SQUEEZE": "string=2",
    "FILL": "bool=2 string=2 int8=3 int16=3 float16=4",
    "RANGE": "int64=2",
    "SELECT_V2": "uint32=2",
    "SPARSE_TO_DENSE": "int64=2 int8=3 uint8=3",
    "BROADCAST_TO": "int8=3 int16=3",
    "DYNAMIC_UPDATE_SLICE": "float16=3 int16=4 int4=5 bfloat16=6",
    "DEQUANTIZE": "int8=2 int16=3 float16=3 int4=6 int2=7 uint4=8",
    "QUANTIZE": "int4=4 uint4=5",
    "EMBEDDING_LOOKUP": "int4=4 int2=5",
    "TRANSPOSE_CONV": "int8=2",
    "CAST": "uint32=2 int8=3 uint16=4 float64=5 float16=5 int4=6 bfloat16=7 int2=8 uint4=8",
}
_TYPE_VERSIONS = {
    op_type: {name: int(version) for name, version in (pair.split("=") for pair in pairs.split())}
    for op_types, pairs in _BY_TYPE.items()
    for op_type in op_types.split()
}
_DATA_AT = {"SPLIT": 1, "FILL": 1, "EMBEDDING_LOOKUP": 1, "TRANSPOSE_CONV": 1, "SELECT_V2": 1, "SPARSE_TO_DENSE": 2}
_ASYMMETRIC = "asymmetric_quantize_inputs"

# Each further version, with whether it is needed.
_BY_USE: dict[str, Callable[[_Use], dict[int, object]]] = {
    "CONV_2D": lambda u: {
        2: u.is_hybrid(),
        5: u.is_hybrid() and u.by_channel(),
        6: u.has_groups(),
        7: u.types[1] == "int4",
        8: u.has_bias_type(),
    },
    "DEPTHWISE_CONV_2D": lambda u: {
        2: (u.option("dilation_w_factor", 1), u.option("dilation_h_factor", 1)) != (1, 1),
        4: u.is_hybrid(),
        6: u.is_hybrid() and u.by_channel(),
        7: u.types[1] == "int4",
    },
    "FULLY_CONNECTED": lambda u: {
        2: u.option("weights_format", "DEFAULT") != "DEFAULT",
        3: u.is_hybrid(),
        5: u.option("keep_num_dims"),
        6: len(u.node.inputs) == 2,
        7: u.types[1] == "int16",
        8: u.has_sparse_weights(),
        9: u.is_hybrid() and u.option(_ASYMMETRIC),
        10: u.types[:2] == ["int8", "int4"],
        11: u.has_bias_type(),
        12: u.is_hybrid() and u.by_channel(),
        13: u.types[:2] == ["int16", "int4"],
        14: u.types[1] == "int2",
    },
    "TRANSPOSE_CONV": lambda u: {
        3: u.types[3],
        4: u.option("fused_activation_function", "NONE") != "NONE",
        5: u.has_bias_type(),
    },
    "BATCH_MATMUL": lambda u: {4: u.is_hybrid() and u.option(_ASYMMETRIC)},
    "SVDF": lambda u: {2: u.is_hybrid(), 4: u.is_hybrid() and u.option(_ASYMMETRIC)},
    "RNN UNIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_RNN": lambda u: {
        2: u.is_hybrid(),
        3: u.is_hybrid() and u.option(_ASYMMETRIC),
    },
    "BIDIRECTIONAL_SEQUENCE_LSTM": lambda u: {2: u.is_hybrid(2), 3: u.is_hybrid(2) and u.option(_ASYMMETRIC)},
    "LSTM": lambda u: {
        2: u.option("kernel_type") == "BASIC",
        3: u.is_hybrid(2),
        4: u.is_hybrid(2) and u.option(_ASYMMETRIC),
        5: u.result == "int16",
    },
    "UNIDIRECTIONAL_SEQUENCE_LSTM": lambda u: {
        2: u.is_hybrid(2),
        3: u.is_hybrid(2) and u.option(_ASYMMETRIC),
        4: u.option("diagonal_recurrent_tensors"),
        5: u.result == "int16",
    },
    "ADD": lambda u: {
        3: u.result == "int16" and not u.option("pot_scale_int16", True),
        5: u.result == "int16" and not u.is_quantized,
    },
    "SUB": lambda u: {3: u.broadcasts_widely(), 5: u.result == "int16" and not u.option("pot_scale_int16", True)},
    "MUL": lambda u: {3: u.rescales_up(), 7: u.result == "int16" and not u.is_quantized},
    "DIV": lambda u: {2: u.broadcasts_widely()},
    "MAXIMUM MINIMUM": lambda u: {3: u.broadcasts_widely()},
    "ABS": lambda u: {4: u.result == "int16" and not u.is_quantized},
    "GATHER": lambda u: {5: u.option("batch_dims"), 6: u.types[1] == "int16"},
    "GATHER_ND": lambda u: {4: u.types[1] == "int16"},
    "EMBEDDING_LOOKUP": lambda u: {4: u.by_channel()},
    "TRANSPOSE": lambda u: {4: u.rank() > 4, 6: u.rank() > 5, 8: u.rank() > 6},
    "SLICE": lambda u: {5: u.rank() > 4},
    "STRIDED_SLICE": lambda u: {
        4: u.rank() > 4,
        6: u.option("ellipsis_mask") or u.option("new_axis_mask"),
        8: u.option("offset"),
    },
    "PAD PADV2": lambda u: {4: u.rank() > 4},
    "SELECT": lambda u: {3: u.rank(1) == 5},
    "SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND": lambda u: {3: u.rank() != 4},
    "RESIZE_BILINEAR": lambda u: {3: u.option("half_pixel_centers")},
    "RESIZE_NEAREST_NEIGHBOR": lambda u: {3: u.option("half_pixel_centers") or u.option("align_corners")},
    "FAKE_QUANT": lambda u: {2: u.option("narrow_range")},
    "DEQUANTIZE": lambda u: {5: u.types[0] == "int8" and u.by_channel(0)},
    "QUANTIZE": lambda u: {
        2: u.result == "int16",
        3: u.by_channel(0, OUTPUT_LEVELS),
        4: u.result == "int4",
        5: u.result == "uint4",
    },
    "CAST": lambda u: {_TYPE_VERSIONS["CAST"].get(u.result, 1): True},
    "WHERE": lambda u: {2: u.types[0] != "bool"},
    "DYNAMIC_UPDATE_SLICE": lambda u: {2: u.types[2] == "int64"},
    "BROADCAST_TO": lambda u: {2: True},  # Its first version was withdrawn.
}

_USE_VERSIONS = {op_type: rule for op_types, rule in _BY_USE.items() for op_type in op_types.split()}


def version_for(node: Node) -> int:
    op_type = node.op_type
    if node.domain or not (op_type in _TYPE_VERSIONS or op_type in _USE_VERSIONS):
        return 1
    use = _Use(node)
    by_type = _TYPE_VERSIONS.get(op_type, {}).get(use.types[_DATA_AT.get(op_type, 0)], 1)
    by_use = _USE_VERSIONS[op_type](use) if op_type in _USE_VERSIONS else {}
    return max([by_type, *(version for version, is_needed in by_use.items() if is_needed)])
