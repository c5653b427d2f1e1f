"""Saving a model in any format of its own dialect."""

from __future__ import annotations

from pathlib import Path

from gir import storage, wire
from gir.errors import GirError
from gir.exporters.files import write_files, write_folder
from gir.formats import Format
from gir.model import Model
from gir.storage import Piece

MAX_MESSAGE_BYTES = 2**31 - 1
_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")


def write(model: Model, path: Path, format: Format, add_shapes: bool = False) -> None:
    if format.message == "SavedModel":
        from gir.exporters.metagraph import encode_saved_model

        message, envelope = encode_saved_model(model, add_shapes)
        as_text = format.is_text or (envelope.is_text and not model.optimized)
        files = {**envelope.files, _SAVED_MODEL_FILES[as_text]: _finish(model, message, format, as_text)}
        write_folder(path, files, envelope.folders, _SAVED_MODEL_FILES)
    elif path.is_dir():
        raise GirError(f"{path} is a folder; choose another name")
    elif format.dialect == "onnx":
        from gir.exporters.onnx import encode_onnx
        from gir.exporters.onnx_data import DataPlan

        plan = DataPlan(model, path)
        write_files({**plan.files, path: _finish(model, encode_onnx(model, plan, add_shapes), format, format.is_text)})
    elif format.message == "MetaGraphDef":
        from gir.exporters.metagraph import checkpoint_beside

        write_files({**checkpoint_beside(model, path), path: encode(model, format, add_shapes)})
    else:
        write_files({path: encode(model, format, add_shapes)})


def encode(model: Model, format: Format, add_shapes: bool = False) -> Piece:
    """The format's one message, with no files beside it."""
    if format.dialect == "onnx":
        from gir.exporters.onnx import encode_onnx
        from gir.exporters.onnx_data import DataPlan

        message = encode_onnx(model, DataPlan(model, None), add_shapes)
    else:
        from gir.exporters import graphdef, metagraph

        if format.message == "SavedModel":
            message = metagraph.encode_saved_model(model, add_shapes)[0]
        else:
            encoder = graphdef.encode_graph_def if format.message == "GraphDef" else metagraph.encode_meta_graph
            message = encoder(model, add_shapes)
    return _finish(model, message, format, format.is_text)


def _finish(model: Model, message: Piece, format: Format, as_text: bool) -> Piece:
    if len(message) > MAX_MESSAGE_BYTES:
        raise GirError(
            f"the model takes {len(message) / 2**30:.1f} GiB, and one {format.message} holds at most 2 GiB; "
            "save it as an ONNX file or a SavedModel, which keep weights in files of their own"
        )
    if not as_text:
        return message
    from google.protobuf import text_format

    messages = model.dialect.messages
    parsed = wire.parse(getattr(messages, format.message), storage.read(message))
    size = parsed.ByteSize()
    parsed.DiscardUnknownFields()
    if parsed.ByteSize() != size:
        raise GirError("the model has fields that are newer than gir, which text cannot hold; save it as binary")
    return text_format.MessageToString(parsed, descriptor_pool=messages.pool).encode()
