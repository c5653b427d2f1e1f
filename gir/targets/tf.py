"""TensorFlow's kernels for a CPU."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby

from gir import dtypes, sizes
from gir.ir.node import Node, Value
from gir.ir.types import pad_rank
from gir.ops.convolution import Conv
from gir.sizes import Dim
from gir.targets.kernels import Kernels, operand, shape_at, sizes_at

kernels = Kernels("TensorFlow")
kernels.has_complex_numbers = kernels.compares_leniently = True
kernels.flushes_denormals = kernels.knows_gelu_by_its_spelling = True

_BROADCASTING = """Add AddV2 Sub Mul MulNoNan Div DivNoNan RealDiv FloorDiv TruncateDiv Mod FloorMod TruncateMod Pow
    Maximum Minimum SquaredDifference Atan2 Xdivy Xlogy Xlog1py Equal NotEqual Less LessEqual Greater GreaterEqual
    LogicalAnd LogicalOr BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift Complex"""


def _broadcast_runs(values: Iterable[Value | None]) -> int:
    """How many axes are left, at most, once a kernel has joined neighbours that broadcast alike."""
    shapes = [value.shape for value in values if value is not None and value.shape is not None]
    rank = max(map(len, shapes), default=0)
    ways: list[object] = []
    for axis, dims in enumerate(zip(*(pad_rank(shape, rank) for shape in shapes), strict=True)):
        if others := {dim for dim in dims if dim != 1}:
            ways.append(tuple(dim == 1 for dim in dims) if len(others) == 1 else axis)
    return len(list(groupby(ways)))


@kernels.refuses(_BROADCASTING, "broadcasts over at most 5 axes")
def broadcast_of_many_axes(node: Node) -> bool:
    return _broadcast_runs(node.inputs) > 5


@kernels.refuses("BroadcastTo", "broadcasts over at most 5 axes")
def expansion_of_many_axes(node: Node) -> bool:
    return _broadcast_runs([operand(node), node.output]) > 5


MAX_RANKS = {"MirrorPad": 5, "Pad": 6, "PadV2": 6, "ArgMax": 7, "ArgMin": 7}
MAX_RANKS |= dict.fromkeys(["SelectV2", "ReverseV2", "Slice", "StridedSlice", "Where"], 8)


@kernels.refuses(" ".join(MAX_RANKS), "has no kernel for so many axes")
def too_many_axes(node: Node) -> bool:
    return any(len(value.shape or ()) > MAX_RANKS[node.op_type] for value in node.inputs if value is not None)


@kernels.refuses("Tile", "cannot tile uint16")
def tile_of_uint16(node: Node) -> bool:
    return operand(node).dtype is dtypes.uint16


@kernels.refuses("TensorScatterUpdate TensorScatterAdd TensorScatterMin TensorScatterMax", "wants something to update")
def scatter_into_nothing(node: Node) -> bool:
    return 0 in (shape_at(node, 0) or ())


@kernels.needs_elements("ResizeNearestNeighbor ResizeBilinear ResizeBicubic", on_request=True)
def image_of_nothing(node: Node) -> Iterable[Dim]:
    return sizes_at(node, 0, slice(1, None))


# Its converter to TFLite, for which many models are brought to TensorFlow


@kernels.refuses("MaxPool Conv2DBackpropInput", "cannot convert its explicit padding to TFLite", runs=True)
def explicit_padding_in_lite(node: Node) -> bool:
    return node.attrs.get("padding") == "EXPLICIT"


@kernels.refuses("ClipByValue", "converts Minimum and Maximum to TFLite, but not this", runs=True)
def clip_in_lite(node: Node) -> bool:
    return True


@kernels.refuses("StridedSlice", "cannot convert new axes beside two free sizes to TFLite", runs=True)
def new_axes_in_lite(node: Node) -> bool:
    free = [size for size in shape_at(node, 0) or () if not isinstance(size, int)]
    return bool(node.attrs.get("new_axis_mask")) and len(free) > 1


@kernels.refuses("Abs", "cannot convert it to TFLite for int64", runs=True)
def wide_abs_in_lite(node: Node) -> bool:
    return operand(node).dtype is dtypes.int64


@kernels.needs_elements("MaxPoolWithArgmax", is_shortcut=True)
def argmax_of_nothing(node: Node) -> Iterable[Dim]:
    return sizes_at(node, 0, slice(None))


# Grappler, which runs unless it is turned off

_KEEP_VALUES = """Identity StopGradient Snapshot CheckNumerics EnsureShape Reshape ExpandDims Squeeze Transpose Reverse
    ReverseV2 Roll DepthToSpace SpaceToDepth BatchToSpace BatchToSpaceND SpaceToBatch SpaceToBatchND"""


kernels.overwrites("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", "/Const /Inv /Scaled /Mul /Mul2 /Offset")


@kernels.is_misoptimized_as_output("Neg Reciprocal LogicalNot Invert")
def second_of_a_pair(node: Node) -> bool:
    """Of two that cancel across a move, it removes the first even if it must keep the second."""
    source = operand(node).node
    while source.op_type in _KEEP_VALUES.split():
        source = operand(source).node
    return source.op_type == node.op_type


@kernels.deviates("Pow", "forgets the axes that a constant exponent adds, as it optimizes")
def exponent_of_higher_rank(node: Node) -> bool:
    base, exponent = shape_at(node, 0), operand(node, 1).tensor
    return base is not None and exponent is not None and len(exponent.shape) > len(base)


@kernels.deviates("Add AddV2", "moves a constant into the BiasAdd before it, though that cannot broadcast its data")
def broadcast_after_bias(node: Node) -> bool:
    biased, constant = sorted((operand(node, 0), operand(node, 1)), key=lambda value: value.node.op_type != "BiasAdd")
    if biased.node.op_type != "BiasAdd" or constant.tensor is None or biased.shape is None:
        return False
    return constant.rank == biased.rank and constant.dims[-1] != biased.dims[-1]


@kernels.deviates("Mul RealDiv", "may end the process as it moves two factors into a convolution of free sizes")
def second_factor_of_convolution(node: Node) -> bool:
    once = scaled_operand(node)
    result = scaled_operand(once.node) if once and len(once.uses) <= 1 else None
    return result is not None and result.node.op_type in ("Conv2D", "Conv3D") and result.type.static_shape is None


def scaled_operand(node: Node) -> Value | None:
    """What a node multiplies or divides by a constant."""
    if node.op_type not in ("Mul", "RealDiv"):
        return None
    x, y = operand(node, 0), operand(node, 1)
    return x if y.tensor is not None else y if x.tensor is not None and node.op_type == "Mul" else None


@kernels.deviates("Conv2D", "ends the process if it fuses a bias into this, and the image is nothing but padding")
def convolution_of_padding(node: Node) -> bool:
    op, image, weights = node.op, shape_at(node, 0), shape_at(node, 1)
    if not isinstance(op, Conv) or isinstance(op.padding, str) or image is None or weights is None:
        return False
    axes = zip(op.space_of(operand(node)), op.padding, op.extents(weights[:2]), strict=True)
    return any(sizes.at_most(extent, sum(pads)) and not sizes.differ(size, 0) for size, pads, extent in axes)
