"""Sequences and optionals."""

from __future__ import annotations

from gir.dialects.base import Reading, View
from gir.dialects.onnx import codec
from gir.dialects.onnx.dialect import onnx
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


@onnx.views("Optional")
def _optional(n: Reading) -> View:
    return sequences.MakeOptional(n.get("type")), n.get(0)
