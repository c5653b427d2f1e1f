"""Operators that no other format can express. They stay opaque, but models are cut at them, so their shapes matter."""

from __future__ import annotations

from gir import sizes
from gir.dialects.tf.dialect import tf
from gir.errors import known
from gir.ir.node import Node
from gir.ir.types import Shape, unknown_shape
from gir.targets.kernels import operand


def _like_operand(node: Node) -> list[Shape | None]:
    return [operand(node).shape]


def _sparse(rank: int, count: int = 1) -> list[Shape | None]:
    """The indices of that many sparse tensors, then their values, then their dense shapes."""
    lengths = unknown_shape(count)
    return [*((length, rank) for length in lengths), *((length,) for length in lengths), *[(rank,)] * count]


def _stated(node: Node, attr: str) -> sizes.Dim:
    size = node.attrs.get(attr, 0)
    return size if size > 0 else sizes.unknown()


def _image(node: Node) -> list[Shape | None]:
    may_move = node.op_type == "DecodeImage" and node.attrs.get("expand_animations", True)
    return [None if may_move else (*unknown_shape(2), _stated(node, "channels"))]


def _sound(node: Node) -> list[Shape | None]:
    return [(_stated(node, "desired_samples"), _stated(node, "desired_channels")), ()]


def _features(node: Node) -> list[Shape | None]:
    batch = () if node.op_type == "ParseSingleExample" else unknown_shape(1)
    batch = known(operand(node).shape, "its rank") if node.op_type == "ParseExampleV2" else batch
    shapes = _sparse(len(batch) + 1, len(node.attrs.get("sparse_types", ())))
    for declared in node.attrs.get("dense_shapes", ()):
        dims = known(declared.dims, "a feature's rank")
        shapes.append((*batch, *(size if size >= 0 else sizes.unknown() for size in dims)))
    return shapes + [unknown_shape(1) for _ in node.outputs[len(shapes) :]]  # Ragged values and splits.


tf.alone_can("hash strings", "StringToHashBucket StringToHashBucketFast StringToHashBucketStrong", _like_operand)
tf.alone_can("hash features", "SparseCross SparseCrossHashed", lambda node: _sparse(2))
tf.alone_can("hash features", "RaggedCross Fingerprint")
tf.alone_can("split text", "StringSplit StringSplitV2", lambda node: _sparse(2))
tf.alone_can("split text", "UnicodeDecode UnicodeDecodeWithOffsets", lambda node: [unknown_shape(1) for _ in range(3)])
tf.alone_can("split text", "StringNGrams DecodeCSV")
tf.alone_can("edit text", "RegexReplace StaticRegexReplace StringLower StringUpper StringStrip", _like_operand)
tf.alone_can("parse tf.Example", "ParseExample ParseExampleV2 ParseSingleExample", _features)
tf.alone_can("parse tf.SequenceExample", "ParseSequenceExample ParseSequenceExampleV2 ParseSingleSequenceExample")
tf.alone_can("decode images", "DecodeJpeg DecodeAndCropJpeg DecodePng DecodeBmp DecodeImage", _image)
tf.alone_can("decode images", "DecodeGif DecodeWebP", lambda node: [unknown_shape(4)])
tf.alone_can("decode sound", "DecodeWav", _sound)
tf.alone_can("decode bytes", "DecodeRaw", lambda node: [(*operand(node).dims, sizes.unknown())])
tf.alone_can("read files", "ReadFile", _like_operand)
tf.alone_can("call Python", "PyFunc PyFuncStateless EagerPyFunc")
tf.alone_can("keep a table that may change", "MutableHashTableV2 MutableHashTableOfTensorsV2 MutableDenseHashTableV2")
tf.alone_can("change a table", "LookupTableInsertV2 LookupTableRemoveV2")
