"""TensorLists, TensorArrays and optionals."""

from __future__ import annotations

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.tf.dialect import tf
from gir.dialects.tf.format import codec
from gir.errors import known, require
from gir.ir import inference
from gir.ir.attributes import ShapeAttr
from gir.ir.node import Value
from gir.ir.types import Kind, Type
from gir.ops import lists, sequences
from gir.rewrite.builder import Builder

tf.maps(lists.ListLength, "TensorListLength")
tf.maps(lists.ListResize, "TensorListResize")
tf.maps(lists.ListPush, "TensorListPushBack")
tf.maps(lists.ListSet, "TensorListSetItem", grows="resize_if_index_out_of_bounds")
tf.maps(lists.ListGet, "TensorListGetItem", dtype="element_dtype")
tf.maps(lists.ListGather, "TensorListGather", dtype="element_dtype")
tf.maps(lists.ListPop, "TensorListPopBack", dtype="element_dtype")
tf.maps(lists.ListStack, "TensorListStack", dtype="element_dtype", ignoring="num_elements")  # That only checks.


@tf.views("TensorListReserve")
def _reserve(n: Reading) -> View:
    return lists.NewList(n["element_dtype"]), n[1], n[0]


@tf.views("EmptyTensorList")
def _empty(n: Reading) -> View:
    return lists.NewList(n["element_dtype"]), n.literal(0, dtypes.int32), n[0]


@tf.emits(lists.NewList)
def _emit_new(b: Builder, op: lists.NewList, length: Value, shape: Value) -> Value:
    return b.native("TensorListReserve", shape, length, element_dtype=op.dtype)


tf.views("TensorListFromTensor")(lambda n: (lists.ListOf(), n[0]))
tf.views("TensorListSplit")(lambda n: (lists.ListSplit(), n[0], n[2]))  # The shape is only checked.
tf.emits(lists.ListOf)(lambda b, op, x: b.native("TensorListFromTensor", x, b.constant(-1, dtypes.int32)))
tf.views("TensorListScatterIntoExistingList")(lambda n: (lists.ListScatter(), n[0], n[2], n[1]))
tf.emits(lists.ListScatter)(lambda b, op, items, at, x: b.native("TensorListScatterIntoExistingList", items, x, at))


@tf.views("TensorListConcatV2")
def _concat(n: Reading) -> View:
    require(n[2].shape == (0,), "it is given the sizes of unset entries")
    return lists.ListConcat(n["element_dtype"]), n[0], n[1]


@tf.emits(lists.ListConcat)
def _emit_concat(b: Builder, op: lists.ListConcat, items: Value, shape: Value) -> list[Value]:
    return b.native_node("TensorListConcatV2", [items, shape, []], {"element_dtype": op.dtype}).outputs


def _shape_operand(n: Reading, shape: ShapeAttr) -> Value:
    return n.literal(-1 if shape.dims is None else shape.dims, dtypes.int32)


@tf.views("TensorListConcat")
def _old_concat(n: Reading) -> View:
    return lists.ListConcat(n["element_dtype"]), n[0], _shape_operand(n, n["element_shape"])


@tf.views("TensorArrayV3")
def _new_array(n: Reading) -> View:
    n.ignore("clear_after_read", "identical_element_shapes", "tensor_array_name")  # They only add checks.
    return lists.NewArray(n["dtype"], n["dynamic_size"]), n[0], _shape_operand(n, n["element_shape"])


def _access(n: Reading, action: lists.ListOp, *extra: Value) -> View:
    handle, *middle, flow = n.inputs
    operands = (handle, flow, *middle, *extra)
    return lists.ArrayAccess(action), *operands


tf.views("TensorArraySizeV3")(lambda n: _access(n, lists.ListLength()))
tf.views("TensorArrayWriteV3")(lambda n: _access(n, lists.ListSet()))
tf.views("TensorArrayScatterV3")(lambda n: _access(n, lists.ListScatter()))
tf.views("TensorArrayReadV3")(lambda n: _access(n, lists.ListGet(n["dtype"]), _shape_operand(n, ShapeAttr(None))))


@tf.views("TensorArrayGatherV3")
def _array_gather(n: Reading) -> View:
    return _access(n, lists.ListGather(n["dtype"]), _shape_operand(n, n["element_shape"]))


@tf.views("TensorArrayConcatV3")
def _array_concat(n: Reading) -> View:
    rest = n["element_shape_except0"].dims
    return _access(n, lists.ListConcat(n["dtype"]), _shape_operand(n, ShapeAttr(None if rest is None else (-1, *rest))))


@tf.emits(sequences.MakeOptional)
def _emit_optional(b: Builder, op: sequences.MakeOptional, x: Value | None = None) -> Value:
    return b.native("OptionalNone") if x is None else b.native("OptionalFromValue", x)


tf.emits(sequences.HasContent)(lambda b, op, x: b.native("OptionalHasValue", x))


@tf.emits(sequences.Content)
def _emit_content(b: Builder, op: sequences.Content, x: Value) -> Value:
    content = known(op.content, "the type of its content")
    held = content if content.kind is Kind.TENSOR else lists.list_type(content.element or Type(), None)
    result = b.native("OptionalGetValue", x, output_types=[held.dtype], output_shapes=[codec.shape_attr(held.shape)])
    inference.assume(result, held)
    return result
