"""Sequences and optionals."""

from __future__ import annotations

from gir.dialects.base import Reading, View
from gir.dialects.onnx.dialect import onnx
from gir.dialects.onnx.format import codec
from gir.ops import sequences

onnx.maps(sequences.SequenceOf, "SequenceConstruct")
onnx.maps(sequences.SequenceLength, "SequenceLength")
onnx.maps(sequences.SequenceAt, "SequenceAt")
onnx.maps(sequences.SequenceInsert, "SequenceInsert")
onnx.maps(sequences.SequenceErase, "SequenceErase")
onnx.maps(sequences.SplitToSequence, "SplitToSequence", axis="axis", keeps_axis="keepdims")
onnx.maps(sequences.JoinSequence, "ConcatFromSequence", axis="axis", new_axis="new_axis")
onnx.maps(sequences.HasContent, "OptionalHasElement")
onnx.maps(sequences.Content, "OptionalGetElement")


@onnx.views("SequenceEmpty")
def _empty(n: Reading) -> View:
    return (sequences.EmptySequence(codec.DTYPES[n.get("dtype", 1)]),)


onnx.emits(sequences.EmptySequence)(lambda b, op: b.native("SequenceEmpty", dtype=op.dtype))


@onnx.views("Optional")
def _optional(n: Reading) -> View:
    return sequences.MakeOptional(n.get("type")), n.get(0)


@onnx.views("SplitToSequence")
def _split_to_sequence(n: Reading) -> View:
    op, split = sequences.SplitToSequence(n["axis"], bool(n["keepdims"])), n.get(1)
    if split is None or op.keeps_axis:
        return op, *n.inputs
    # PyTorch's `unbind` counts on the runtime, which drops the axis for a scalar and fails unless that is 1.
    return (op.replace(keeps_axis=True), n[0], split) if split.rank else (op, n[0])
