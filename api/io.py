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
        from gir.importers.checkpoint import captured_variables

        model = load(source.graph)
        model.checkpoint = captured_variables(source)
        model.graph.set_outputs(model.graph.value(tensor.name) for tensor in source.outputs)
        return model
    message = source.as_graph_def() if hasattr(source, "as_graph_def") else source
    name = message.DESCRIPTOR.name if hasattr(message, "DESCRIPTOR") else None
    for row in formats.FORMATS.values():
        if row.message == name and not row.is_text:
            return reading.read(message.SerializeToString(deterministic=True), tags=tags, format=row.name)
    raise GirError(f"cannot load a {type(source).__name__}; give a path, bytes, a message, a tf.Graph or a function")


def use_checkpoint(model: Model, path: PathLike | None) -> None:
    """Take the variables' values from this checkpoint, if one is named: a prefix, one of its files, or its folder."""
    if path:
        if model.dialect.name != "tf":
            raise GirError("an ONNX model has no variables; leave out --checkpoint")
        from gir.importers.checkpoint import open_checkpoint

        model.checkpoint = open_checkpoint(as_path(path))


def as_model(source: Any) -> Model:
    return source if isinstance(source, Model) else load(source)


@collector_paused()
def save(
    model: Model, path: PathLike, format: str | None = None, add_shapes: bool = False, force: bool = False
) -> list[str]:
    """Write a model in the format that the name, or `format`, asks for. The model in memory does not change.

    Returns notes on what the format needed. A SavedModel that has become fit only for serving replaces the one that it
    was made from only with `force`.
    """
    chosen = formats.for_output(as_path(path), format)
    if chosen.message == "SavedModel" and not force:
        from gir.passes.tf.packaging import check_may_replace

        check_may_replace(model, as_path(path))
    model, notes = _in_format(model, chosen)
    writing.write(model, as_path(path), chosen, add_shapes)
    return notes


@collector_paused()
def to_bytes(model: Model, format: str | None = None, add_shapes: bool = False) -> bytes:
    """The model as one serialized message; by default, of the kind that it was read from."""
    chosen = formats.named(format or model.format.removesuffix("_text"))
    return storage.read(writing.encode(_in_format(model, chosen)[0], chosen, add_shapes))


def to_message(model: Model, format: str | None = None, add_shapes: bool = False) -> Any:
    """The model as TensorFlow's or onnx's own message object. That package must be installed."""
    chosen = formats.named((format or model.format).removesuffix("_text"))
    try:
        module = importlib.import_module(_MESSAGE_MODULES[chosen.message])
    except ImportError:
        raise GirError(f"a {chosen.message} object needs TensorFlow; without it, use gir.to_bytes") from None
    return getattr(module, chosen.message).FromString(to_bytes(model, chosen.name, add_shapes))


def _in_format(model: Model, format: formats.Format) -> tuple[Model, list[str]]:
    if model.dialect.name != format.dialect:
        from gir.api.convert import convert

        model = convert(model, format.name)
    if format.dialect != "tf":
        return model, []
    from gir.passes.tf.packaging import package

    return package(model, format)
