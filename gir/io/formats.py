"""The table of file formats: which one a name asks for, and which one a file is in.

A row's dialect also names the modules that read and write it, `importers/DIALECT/model.py` and
`api/formats/DIALECT.py`, so that only those in use are imported.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from gir.errors import GirError, did_you_mean
from gir.io.probe import Probe
from gir.io.storage import Stored


class Format(NamedTuple):
    name: str
    dialect: str
    suffix: str
    message: str  # What a file holds. Formats that spell one thing in different ways share it.
    recognizes: Callable[[Probe], bool]
    has_signatures: bool = False  # Otherwise, the keys of a signature become the names of tensors.
    main_file: str = ""  # If a model is a folder, the file in it that holds the message.

    @property
    def is_text(self) -> bool:
        return self.name.endswith("_text")


def _protobuf(
    name: str, dialect: str, suffix: str, message: str, has_signatures: bool = False, main_file: str = ""
) -> Format:
    def recognizes(probe: Probe) -> bool:
        is_text = name.endswith("_text")
        return probe.first_field in _TEXT_FIELDS[message].split() if is_text else probe.message == message

    return Format(name, dialect, suffix, message, recognizes, has_signatures, main_file)


_TEXT_FIELDS = {
    "GraphDef": "node library versions version debug_info",
    "MetaGraphDef": "meta_info_def graph_def saver_def collection_def signature_def asset_file_def object_graph_def",
    "SavedModel": "saved_model_schema_version meta_graphs",
    "ModelProto": "ir_version opset_import producer_name graph",
}
FORMATS = {
    row.name: row
    for row in (  # Longer suffixes first. Binary protobuf has no mark of its own, so it comes last.
        Format("tflite", "tflite", ".tflite", "TFLite model", lambda probe: probe.head[4:8] == b"TFL3", True),
        _protobuf("metagraph_text", "tf", ".meta.pbtxt", "MetaGraphDef", has_signatures=True),
        _protobuf("onnx_text", "onnx", ".onnx.pbtxt", "ModelProto"),
        _protobuf("graphdef_text", "tf", ".pbtxt", "GraphDef"),
        _protobuf("saved_model_text", "tf", "", "SavedModel", has_signatures=True, main_file="saved_model.pbtxt"),
        _protobuf("graphdef", "tf", ".pb", "GraphDef"),
        _protobuf("metagraph", "tf", ".meta", "MetaGraphDef", has_signatures=True),
        _protobuf("onnx", "onnx", ".onnx", "ModelProto"),
        _protobuf("saved_model", "tf", "", "SavedModel", has_signatures=True, main_file="saved_model.pb"),
    )
}


def named(name: str) -> Format:
    if name not in FORMATS:
        raise GirError(f"there is no format {name!r}{did_you_mean(name, FORMATS) or '; use ' + ', '.join(FORMATS)}")
    return FORMATS[name]


def detect(data: Stored) -> Format:
    probe = Probe(data)
    for row in FORMATS.values():
        if row.recognizes(probe):
            return row
    raise probe.refusal()


def by_suffix(path: Path) -> Format | None:
    return next((row for row in FORMATS.values() if row.suffix and path.name.lower().endswith(row.suffix)), None)


def for_output(path: Path, override: str | None = None) -> Format:
    if row := named(override) if override else by_suffix(path):
        return row
    if path.suffix[1:].isalpha() and not path.is_dir():  # A folder may well be called `model-1.2`.
        suffixes = ", ".join(sorted(row.suffix for row in FORMATS.values() if row.suffix))
        raise GirError(
            f"cannot tell a format from the name {path.name!r}; end it in one of {suffixes}, "
            "give it no suffix for a SavedModel, or use --format"
        )
    return FORMATS["saved_model"]
