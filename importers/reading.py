"""Opening a model in any format."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from gir.errors import GirError
from gir.formats import FORMATS
from gir.importers.detect import detect, text_to_binary
from gir.model import Model
from gir.storage import File, Stored


def read_path(path: Path, tags: Sequence[str] | None = None) -> Model:
    found = (path / name for name in ("saved_model.pb", "saved_model.pbtxt") if os.path.isfile(path / name))
    file = next(found, path)
    if not os.path.isfile(file) or file.suffix == ".index":
        from gir.importers.checkpoint import meta_graph_of_checkpoint, open_checkpoint

        if meta_graph := meta_graph_of_checkpoint(path):
            model = read_path(meta_graph)
            model.checkpoint = open_checkpoint(meta_graph)
            return model
        if os.path.isdir(file):
            raise GirError(f"{path}: this folder has no saved_model.pb, and no checkpoint with a .meta file")
    try:
        return read(File(file).whole(), file, tags)
    except OSError as error:
        raise GirError(f"cannot read {error.filename or file}: {error.strerror}") from None
    except GirError as error:
        raise GirError(f"cannot open {file}: {error}") from None


def read(data: Stored, path: Path | None = None, tags: Sequence[str] | None = None, format: str = "") -> Model:
    """`format` names the binary format, where the caller knows it."""
    format, is_text = (format, False) if format else detect(data)
    model = Model(FORMATS[format].dialect)
    model.path = path
    model.format = f"{format}_text" if is_text and format != "saved_model" else format
    if is_text:
        messages = model.dialect.messages
        data = text_to_binary(data, getattr(messages, FORMATS[format].message)(), messages.pool)
    if format == "onnx":
        from gir.importers.onnx import read_onnx

        read_onnx(model, data)
        return model
    from gir.importers import graphdef, metagraph

    if format == "graphdef":
        graphdef.read_graph_def(model, data)
    elif format == "metagraph":
        metagraph.read_meta_graph(model, data)
    else:
        metagraph.read_saved_model(model, data, is_text, tags)
    return model
