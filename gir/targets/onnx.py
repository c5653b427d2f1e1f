"""ONNX Runtime's kernels for a CPU."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from itertools import islice

from gir import dtypes, sizes
from gir.dtypes import DType
from gir.ir.node import Node, Value
from gir.ir.traversal import reach, upstream
from gir.ops.elementwise import Elementwise
from gir.ops.indexing import AlongAxis, Slice
from gir.ops.linalg import Einsum
from gir.ops.padding import Pad
from gir.sizes import Dim
from gir.targets.kernels import Kernels, operand, shape_at, sizes_at

kernels = Kernels("ONNX Runtime")
kernels.dilates_every_convolution = kernels.infers_untaken_branches = kernels.skips_half_rounding = True
kernels.attention_hides_lowest, kernels.attends_from_opset = True, 23

_MAX_MOVE = 16  # Nodes that a Transpose is taken to be moved across.
_MAX_UNSHARED = 1 << 16  # Elements that are too few to be worth a second thread.


def _opset(node: Node) -> int:
    return node.graph.model.opsets.get("", 0)


# Empty tensors


@kernels.needs_elements("MaxPool AveragePool LpPool")
def pool_of_nothing(node: Node) -> Iterable[Dim]:
    return sizes_at(node, 0, slice(1, None))


@kernels.needs_elements("GlobalAveragePool GlobalMaxPool GlobalLpPool", is_shortcut=True)
def global_pool_of_nothing(node: Node) -> Iterable[Dim]:
    return sizes_at(node, 0, slice(1, None))


@kernels.needs_elements("Conv")
def convolution_to_nothing(node: Node) -> Iterable[Dim]:
    return (node.output.shape or ())[2:]


@kernels.needs_elements("LayerNormalization RMSNormalization")
def norm_of_nothing(node: Node) -> Iterable[Dim]:
    axis = node.attrs.get("axis", -1)
    scale = shape_at(node, 1) or ()
    # A scale of several elements fits only an axis that has as many.
    return () if axis == -1 and scale and sizes.at_most(2, scale[-1]) else sizes_at(node, 0, slice(axis, None))


@kernels.needs_elements("Attention", on_request=True)
def attention_to_nothing(node: Node) -> Iterable[Dim]:
    return (dim for position in range(3) for dim in sizes_at(node, position, slice(None)))


@kernels.needs_elements("Einsum", is_shortcut=True)
def batched_einsum_of_nothing(node: Node) -> Iterable[Dim]:
    """It divides by zero, which ends the process."""
    op, shapes = node.op, [shape_at(node, position) for position in range(len(node.inputs))]
    if not isinstance(op, Einsum) or len(shapes) != 2 or shapes[0] is None or shapes[1] is None:
        return ()
    (left, right), result = op.labels([len(shapes[0]), len(shapes[1])])
    return shapes[0] + shapes[1] if op.is_product(left, right, result) and {*left} & {*right} & {*result} else ()


@kernels.needs_elements("LSTM GRU")
def recurrence_over_nothing(node: Node) -> Iterable[Dim]:
    """It ends the process. Only an LSTM may have no steps."""
    return sizes_at(node, 0, slice(node.op_type == "LSTM", 2))


# Operators that are refused in some forms


@kernels.refuses("LSTM GRU", "has no recurrent layers in float64")
def recurrence_in_double(node: Node) -> bool:
    return operand(node).dtype is dtypes.float64


@kernels.refuses("Mod", "has no floored Mod of floats before opset 28")
def floored_float_mod(node: Node) -> bool:
    return operand(node).dtype.is_float and not node.attrs.get("fmod") and _opset(node) < 28


@kernels.refuses("MaxPool AveragePool LpPool", "wants the padding smaller than the window")
def padding_beyond_window(node: Node) -> bool:
    return any(map(operator.ge, node.attrs.get("pads", ()), node.attrs["kernel_shape"] * 2))


@kernels.refuses("AveragePool", "refuses SAME padding that comes out negative, before opset 19")
def negative_same_padding(node: Node) -> bool:
    if _opset(node) >= 19 or not node.attrs.get("auto_pad", "").startswith("SAME"):
        return False
    space = sizes_at(node, 0, slice(2, None))
    axes = zip(space, node.attrs["kernel_shape"], node.attrs.get("strides", ()), strict=False)
    return any(window < ((size - 1) % stride + 1 if isinstance(size, int) else stride) for size, window, stride in axes)


@kernels.refuses("Resize", "does not load a Resize with `axes` once it has moved a transpose through it")
def resize_with_axes(node: Node) -> bool:
    return "axes" in node.attrs


@kernels.refuses("ScatterND ScatterElements", "cannot combine 16-bit floats as it scatters them")
def combining_half_scatter(node: Node) -> bool:
    return node.attrs.get("reduction", "none") != "none" and operand(node).dtype in (dtypes.float16, dtypes.bfloat16)


@kernels.refuses("Multinomial", "draws for no empty batch")
def draw_for_no_rows(node: Node) -> bool:
    return not sizes.differ(sizes_at(node, 0, slice(1))[0], 0)


@kernels.refuses("Einsum", "wants every ellipsis to stand for equally many axes")
def uneven_ellipses(node: Node) -> bool:
    terms = node.attrs["equation"].partition("->")[0].replace(" ", "").split(",")
    pairs = zip(terms, node.inputs, strict=False)
    return len({len(x.shape) - len(term) for term, x in pairs if "..." in term and x and x.shape is not None}) > 1


@kernels.refuses("Attention", "wants a mask entry for each query and key")
def broadcast_mask(node: Node) -> bool:
    queries, mask = shape_at(node, 0), shape_at(node, 3)
    if queries is None or mask is None:
        return False
    return len(mask) < 2 or mask[-2] == 1 != queries[-2] or mask[-1] == 1 != (shape_at(node, 2) or (0, 0))[-2]


@kernels.refuses("Attention", "wants a positive scale")
def negative_attention_scale(node: Node) -> bool:
    return bool(node.attrs.get("scale", 1) <= 0)


@kernels.refuses("RotaryEmbedding", "wants angles or positions for each batch entry and token")
def broadcast_angles(node: Node) -> bool:
    x, given = shape_at(node, 0), shape_at(node, 3 if len(node.inputs) > 3 else 1)
    return bool(x and given and (given[0] == 1 != x[0] or given[1] == 1 != x[-2]))


# Answers that are not the specification's


@kernels.deviates("Gather", "copies only the first string of each row that it gathers")
def gather_of_string_rows(node: Node) -> bool:
    data, axis = operand(node), node.attrs.get("axis", 0)
    if data.dtype is not dtypes.string or axis == -1:
        return False
    return data.shape is None or any(dim != 1 for dim in data.shape[axis:][1:])


@kernels.deviates("ReduceSum", "sums integers in float64, which rounds and does not wrap")
def integer_sum(node: Node) -> bool:
    data = operand(node)
    if not data.dtype.is_integer or _holds_sizes(data):
        return False
    return data.node.op_type != "Cast" or not _is_far_narrower(operand(data.node).dtype, data.dtype)


@kernels.deviates("ReduceProd", "multiplies integers in float64, which rounds and does not wrap")
def integer_product(node: Node) -> bool:
    return operand(node).dtype.is_integer and not _holds_sizes(operand(node))


def _is_far_narrower(narrow: DType, wide: DType) -> bool:
    return narrow is dtypes.bool_ or (narrow.is_integer and narrow.bits <= 32 < wide.bits)


def _holds_sizes(value: Value) -> bool:
    while value.symbolic is None and value.node.op_type in ("Cast", "Gather", "Slice") and not value.fed:
        value = operand(value.node)
    if value.symbolic is None:
        return value.node.op_type == "Shape"
    return all(isinstance(entry, int) or sizes.is_made_of_sizes(entry) for entry in value.entries())


@kernels.deviates("ScatterND", "loses updates where several threads combine them into one place")
def racing_scatter(node: Node) -> bool:
    indices, updates = operand(node, 1), operand(node, 2)
    if node.attrs.get("reduction", "none") == "none" or operand(node).shape is None or indices.shape is None:
        return False
    is_small = updates.shape is not None and sizes.at_most(sizes.product(updates.shape), _MAX_UNSHARED)
    return isinstance(indices.dims[-1], int) and not is_small


@kernels.deviates("LSTM GRU RNN", "overflows in the Softplus of a recurrent layer")
def recurrent_softplus(node: Node) -> bool:
    return "softplus" in map(str.lower, node.attrs.get("activations", ()))


@kernels.deviates("Shrink", "does not round the bias to the integers that it shrinks")
def shrinking_integers(node: Node) -> bool:
    return operand(node).dtype.is_integer


@kernels.deviates("SplitToSequence", "drops the axis for a scalar `split` too, if `keepdims` is 0")
def split_by_scalar_without_axis(node: Node) -> bool:
    return node.attrs.get("keepdims") == 0 and len(node.inputs) > 1 and not shape_at(node, 1)


@kernels.deviates("Shape", "takes a part of a shape for empty if it cannot infer the rank")
def part_of_inferred_shape(node: Node) -> bool:
    return bool(node.attrs) and operand(node) not in node.graph.model.graph.inputs


@kernels.is_fragile("Loop")
def loop_that_may_gather_nothing(node: Node) -> bool:
    """With no trips, what it gathers has the shape that the runtime infers, unless the body declares one."""
    body, (trips, condition, *carried) = node.subgraphs[0], (*node.inputs, None, None)[: max(len(node.inputs), 2)]
    starts = condition is None or (condition.tensor is not None and condition.array().all())
    if starts and (trips is None or (trips.tensor is not None and trips.array().all())):
        return False
    declared = body.envelope.declared_shapes() if body.envelope else {}
    gathered = zip(node.outputs[len(carried) :], body.outputs[len(carried) + 1 :], strict=False)
    return any(result.used and declared.get(pin.name, ()) is None for result, pin in gathered)


# Its optimizer, which runs unless it is turned off


@kernels.refuses("Reshape Transpose Squeeze Unsqueeze Slice MaxPool", "does not load this behind an int8 quantizer")
def move_after_int8_pair(node: Node) -> bool:
    """It quantizes the result too, and then turns the new pair to uint8 but for its `output_dtype`."""
    source = operand(node).node
    if _opset(node) < 21 or source.op_type != "DequantizeLinear" or len(source.inputs) < 3:
        return False
    levels = operand(source)
    return levels.node.op_type == "QuantizeLinear" and levels.dtype is dtypes.int8 and shape_at(source, 1) in ((), (1,))


@kernels.deviates("Resize", "moves a Transpose through it even if it then cannot interpolate along those axes")
def interpolation_across_layouts(node: Node) -> bool:
    x, result = operand(node), node.output
    if node.attrs.get("mode", "nearest") == "nearest" or x.shape is None or result.shape is None or x.rank != 4:
        return False

    def crossed(source: Node) -> list[Node]:
        is_crossed = isinstance(source.op, Elementwise | AlongAxis | Slice | Pad)
        return [value.node for value in source.inputs if is_crossed and value and value.shape and value.rank == 4]

    above = reach([x.node] if x.dims[2] != result.dims[2] and x.dims[3] != result.dims[3] else [], crossed)
    return any(n.op_type == "Transpose" and n.attrs.get("perm") == (0, 2, 3, 1) for n in islice(above, _MAX_MOVE))


@kernels.refuses("MatMul", "ends the process as it moves a Transpose of the first axis across a Cast into this")
def product_of_cast_transpose(node: Node) -> bool:
    ranks = {None if x.shape is None else x.rank for x in node.inputs if x}
    casts = [x.node for x in node.inputs if x and x.node.op_type == "Cast"] if len(ranks) > 1 else []
    perms = [source.attrs.get("perm", ()) for cast in casts if (source := operand(cast).node).op_type == "Transpose"]
    return any(len(perm) > 2 and perm[:-2] == tuple(range(1, len(perm) - 1)) for perm in perms)


@kernels.deviates("Div", "fuses this into a normalization wrongly, if the data is a vector or is broadcast")
def norm_of_low_rank(node: Node) -> bool:
    x, root = shape_at(node, 0), operand(node, 1)
    if root.node.op_type != "Sqrt" or x is None or root.shape is None or 2 <= len(x) >= root.rank:
        return False
    return any(source.op_type == "ReduceMean" for source in islice(upstream([root.node]), 4))
