"""Loading and saving."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from gir import formats, storage
from gir.api.plugins import load_plugins
from gir.errors import GirError
from gir.exporters import writing
from gir.importers import reading
from gir.model import Model

PathLike: TypeAlias = str | os.PathLike[str]

_MESSAGE_MODULES = {
    "GraphDef": "tensorflow.core.framework.graph_pb2",
    "MetaGraphDef": "tensorflow.core.protobuf.meta_graph_pb2",
    "SavedModel": "tensorflow.core.protobuf.saved_model_pb2",
    "ModelProto": "onnx",
}


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A graph is many long-lived objects, which the cycle collector would only scan again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def as_path(path: PathLike) -> Path:
    return Path(path).expanduser()


@collector_paused()
def load(source: Any, tags: Sequence[str] | None = None) -> Model:
    """Open a model, whose format is read from its content.

    `source` is a path, bytes, a TensorFlow or onnx message, a `tf.Graph` or a concrete function. `tags` choose among
    a SavedModel's metagraphs; the default is `serve`, else the first.
    """
    load_plugins()
    if isinstance(source, str | os.PathLike):
        return reading.read_path(as_path(source), tags)
    if isinstance(source, bytes | bytearray | memoryview):
        return reading.read(bytes(source), tags=tags)
    if hasattr(source, "structured_outputs") and hasattr(source, "graph"):
        model = load(source.graph)
        model.graph.set_outputs(model.graph.value(tensor.name) for tensor in source.outputs)
        return model
    message = source.as_graph_def() if hasattr(source, "as_graph_def") else source
    name = message.DESCRIPTOR.name if hasattr(message, "DESCRIPTOR") else None
    for row in formats.FORMATS.values():
        if row.message == name and not row.is_text:
            return reading.read(message.SerializeToString(deterministic=True), tags=tags, format=row.name)
    raise GirError(f"cannot load a {type(source).__name__}; give a path, bytes, a message, a tf.Graph or a function")


def as_model(source: Any) -> Model:
    return source if isinstance(source, Model) else load(source)


@collector_paused()
def save(model: Model, path: PathLike, format: str | None = None, add_shapes: bool = False) -> None:
    """Write a model in the format that the name, or `format`, asks for. The model in memory does not change."""
    chosen = formats.for_output(as_path(path), format)
    writing.write(_in_dialect(model, chosen), as_path(path), chosen, add_shapes)


def to_bytes(model: Model, format: str | None = None, add_shapes: bool = False) -> bytes:
    """The model as one serialized message; by default, of the kind that it was read from."""
    chosen = formats.named(format or model.format.removesuffix("_text"))
    return storage.read(writing.encode(_in_dialect(model, chosen), chosen, add_shapes))


def to_message(model: Model, format: str | None = None, add_shapes: bool = False) -> Any:
    """The model as TensorFlow's or onnx's own message object. That package must be installed."""
    chosen = formats.named((format or model.format).removesuffix("_text"))
    try:
        module = importlib.import_module(_MESSAGE_MODULES[chosen.message])
    except ImportError:
        raise GirError(f"a {chosen.message} object needs TensorFlow; without it, use gir.to_bytes") from None
    return getattr(module, chosen.message).FromString(to_bytes(model, chosen.name, add_shapes))


def _in_dialect(model: Model, format: formats.Format) -> Model:
    if model.dialect.name == format.dialect:
        return model
    from gir.api.convert import convert

    return convert(model, format.name)
