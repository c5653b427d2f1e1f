"""Deciding which of an ONNX model's tensors live in data files, and in which."""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from gir import dtypes, storage
from gir.dialects.onnx.codec import External
from gir.model import Model
from gir.node import Node
from gir.storage import SMALL, File, Piece, Span
from gir.tensor import Tensor, same_bytes

_INLINE_LIMIT = 2**31 - (64 << 20)  # A message must stay under 2 GiB, nodes and all.
_ALIGNMENT = 64


class DataPlan:
    """`moved` has each tensor whose record must be rewritten, with its new place (None is inside the model)."""

    def __init__(self, model: Model, path: Path | None) -> None:
        """With no path, every tensor goes inside the model."""
        self.moved: dict[Tensor, External | None] = {}
        self.files: dict[Path, Piece] = {}
        externals: dict[Tensor, External] = model.envelope.externals if model.envelope else {}
        live = dict.fromkeys(tensor for graph in model.graphs() for node in graph.nodes for tensor in tensors_of(node))
        self._externals = externals
        if path is None:
            self.moved = {tensor: None for tensor in live if tensor in externals and not tensor.problem}
            return
        by_file = defaultdict(list)
        for tensor, where in externals.items():
            by_file[where.location].append(tensor)
        loose: list[Tensor] = []
        repacked = []
        for location, file in (model.envelope.data_files if model.envelope else {}).items():
            kept = [tensor for tensor in by_file[location] if tensor in live]
            if len(kept) == len(by_file[location]) or any(tensor.problem for tensor in kept):
                if (name := self._claim(path, location, file)) != location:
                    self.moved.update({tensor: externals[tensor]._replace(location=name) for tensor in kept})
            else:
                loose += kept
                repacked.append(location)
        inline = [t for t in live if t not in externals and not t.problem and t.dtype is not dtypes.string]
        if repacked or sum(tensor.stored_bytes for tensor in inline) > _INLINE_LIMIT:
            loose += [
                tensor for tensor in inline if tensor.stored_bytes >= SMALL and tensor.stored_bytes >= tensor.nbytes
            ]
        if loose:
            self._pack(loose, path, f"{path.name}.data")

    def place(self, tensor: Tensor) -> External | None:
        return self.moved.get(tensor, self._externals.get(tensor))

    def _pack(self, tensors: list[Tensor], path: Path, location: str) -> None:
        parts: list[Piece] = []
        offsets, size = [], 0
        for tensor in tensors:
            padding = -size % _ALIGNMENT
            parts += [bytes(padding), tensor.payload()]
            offsets.append(size + padding)
            size += padding + tensor.nbytes
        name = self._claim(path, location, storage.Rope(parts))
        self.moved.update({t: External(name, offset, t.nbytes) for t, offset in zip(tensors, offsets, strict=True)})

    def _claim(self, path: Path, location: str, content: Piece) -> str:
        """The first name that is free or already holds these bytes. Any other may belong to another model."""
        for name in itertools.chain([location], (f"{location}.{number}" for number in itertools.count(1))):
            target = path.parent / name
            escapes = not Path(os.path.realpath(target.parent)).is_relative_to(os.path.realpath(path.parent))
            if escapes:
                return self._claim(path, target.name, content)
            if target == path or target in self.files:
                continue
            if not os.path.lexists(target):
                self.files[target] = content
            elif not (target.is_file() and _holds(File(target).whole(), content)):
                continue
            return name
        raise AssertionError("unreachable")


def _holds(file: Span, content: Piece) -> bool:
    if len(file) != len(content):
        return False
    sources = (span.source for span in (file, content) if isinstance(span, Span))
    descriptors = [source.descriptor for source in sources if isinstance(source, File)]
    if len(descriptors) == 2 and os.path.sameopenfile(*descriptors):
        return True
    offset = 0
    for leaf in storage.leaves(content):
        if not same_bytes(file.slice(offset, offset + len(leaf)), leaf):
            return False
        offset += len(leaf)
    return True


def tensors_of(node: Node) -> Iterator[Tensor]:
    return (value for value in node.attrs.values() if isinstance(value, Tensor))
