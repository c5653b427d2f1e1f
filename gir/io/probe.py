"""Looking into a file, to tell which format it is in."""

from __future__ import annotations

import codecs
import re
from collections import Counter
from functools import cached_property

from gir.errors import GirError
from gir.io import storage, wire
from gir.io.storage import Stored

_HEAD_BYTES = 1 << 16
_FOREIGN = {
    rb"version https://git-lfs": "it is a Git LFS pointer, not the model; run `git lfs pull`",
    rb"\x89HDF": "it is an HDF5 file; export it from Keras as a SavedModel with `model.export(folder)`",
    rb"PK\x03\x04.*saved_model\.pb": "it is a zipped SavedModel; unpack it, and name the folder",
    rb".{257}ustar": "it is a tar archive; unpack it first",
    rb"PK\x03\x04": "it is a zip archive, such as a .keras or PyTorch file; export it as a SavedModel or to ONNX",
    rb"\x80[\x02-\x05]": "it is a Python pickle, such as a PyTorch file; export it with `torch.onnx.export`",
    rb"....ORTM": "it is in ONNX Runtime's own format; give gir the .onnx file that it was converted from",
    rb"GGUF": "it is a GGUF file, which holds no graph",
    rb"....\x00\x00\x00\x00\{\"": "it is a safetensors file, which holds no graph",
    rb"\x1f\x8b": "it is compressed with gzip; unpack it first",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": "it is a web page; the download probably failed",
    rb"\xff\xfe|\xfe\xff": "it is UTF-16 text; save it as UTF-8",
}
_FIRST_FIELD = re.compile(rb"(?:\s|#[^\n]*+\n)*+([a-z_]+)\s*[:{<]")
_OP_TYPE = re.compile(rb"[A-Za-z_][\w>.\-/]*")


class Probe:
    """What the rows of the table of formats ask about a file. Each answer is worked out once."""

    def __init__(self, data: Stored) -> None:
        self.data = data
        self.head = bytes(storage.view(data)[:_HEAD_BYTES])
        if not (text := self.head.removeprefix(codecs.BOM_UTF8)).strip():
            raise GirError("it is empty")
        self.first_field = found[1].decode() if (found := _FIRST_FIELD.match(text)) else ""  # Of protobuf's text form.
        self._problem = "it is not a TensorFlow, ONNX or TFLite model, or it is cut short"

    @cached_property
    def message(self) -> str:
        """The binary protobuf message that it holds, if it is one that gir knows."""
        try:
            return _message_in(self.data)
        except GirError as error:
            self._problem = str(error)
            return ""

    def refusal(self) -> GirError:
        """What to say of a file that no row recognizes."""
        ends = self.head + bytes(storage.view(self.data)[-_HEAD_BYTES:])  # A zip archive lists its files last.
        advice = (advice for signature, advice in _FOREIGN.items() if re.match(signature, ends, re.DOTALL))
        return GirError(next(advice, self._problem))


def _message_in(data: Stored) -> str:
    counts: Counter[tuple[int, int]] = Counter()
    first: dict[int, Stored] = {}
    for number, wire_type, payload in wire.records(data):
        counts[number, wire_type] += 1
        if wire_type == wire.LENGTH:
            first.setdefault(number, payload)
        if counts[1, wire.LENGTH] > 1:
            return "GraphDef"
    if 1 in first:
        return "GraphDef" if _is_node(first[1]) or 2 not in first else "MetaGraphDef"
    if 7 in first and (counts[1, wire.VARINT] or 8 in first):
        return "ModelProto"
    if 2 in first and counts[1, wire.VARINT] and not counts.keys() - {(1, wire.VARINT), (2, wire.LENGTH)}:
        return "SavedModel"
    if not counts[1, wire.VARINT] and (2 in first or 4 in first):
        # Field 2 is a metagraph's graph, or the library of a graph with no nodes.
        inner = (payload for number, _, payload in wire.records(first.get(2, b"")) if number == 1)
        return "MetaGraphDef" if _is_node(next(inner, b"")) else "GraphDef"
    return ""


def _is_node(data: Stored) -> bool:
    return any(number == 2 and _OP_TYPE.fullmatch(storage.read(payload)) for number, _, payload in wire.records(data))
