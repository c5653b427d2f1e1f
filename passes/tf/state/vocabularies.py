"""Reading the text files and checkpoints that fill a model's tables, for a format that has no loader to do so."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gir import dtypes
from gir.dialects.tf.dialect import tf
from gir.dialects.tf.format import references
from gir.dialects.tf.format.checkpoint import read_entry
from gir.dialects.tf.format.envelope import saved_model_of
from gir.dialects.tf.ops import state
from gir.dtypes import DType
from gir.errors import GirError
from gir.io import files, storage
from gir.ir.graph import Graph
from gir.ir.model import Model
from gir.ir.node import Node, Value
from gir.ir.tensor import Tensor
from gir.ops.sources import Constant, Input
from gir.ops.tables import FillTable, FixedTable
from gir.passes.tf.state import freeze, saver
from gir.passes.tf.state.initializers import SET_UP, Initializers
from gir.rewrite.edit import Edit

_FILLS = {"InitializeTableFromTextFile": "InitializeTable", "InitializeTableFromTextFileV2": "InitializeTableV2"}
_READS = ("LookupTableFindV2", "LookupTableSizeV2", "LookupTableExportV2")
_EDITS = ("LookupTableInsert", "LookupTableRemove")
_LINE_NUMBER, _WHOLE_LINE = -1, -2
_ASSETS = "assets"


def embed_vocabularies(model: Model) -> list[str]:
    """Fill tables from constants in place of files, and drop what passes on the paths. Returns notes for the user.

    The model is then fit only to be translated: its envelope still speaks of assets.
    """
    assets = references.assets(model) if model.envelope else {}
    notes: list[str] = []
    for node in [node for node in model.graph.nodes if node.op_type in _FILLS]:
        handle, path = node.inputs
        table = handle and state.before_identities(handle).op
        if isinstance(table, FixedTable) and handle and path:
            name, text = _open(model, _origin(path), assets, node, notes)
            try:
                keys, values = _columns(text, {**tf.defaults(node), **node.attrs}, table)
            except (ValueError, OverflowError) as error:
                raise GirError(f"cannot read the vocabulary {name}: {error}") from None
            _fill_from(node, handle, keys, values)
    for node, filename in assets.items():
        _drop_path(model.graph, node, filename)
    _fix_restored_tables(model)
    return notes


def _fix_restored_tables(model: Model) -> None:
    """A table that could change, but that only the saver ever writes, is a fixed one. Older Keras layers have such."""
    graph, checkpoint = model.graph, model.checkpoint
    tables = [node for node in graph.nodes if node.op_type == "MutableHashTableV2"]
    if not tables or checkpoint is None or any(node.op_type.startswith(_EDITS) for node in model.nodes()):
        return
    running, restored = Initializers(model).running, {}
    for table in (node for node in tables if node in running):
        match [node for node in table.output.consumers if node.op_type not in _READS]:
            case [fill] if isinstance(fill.op, FillTable) and fill not in running:
                parts = map(state.before_identities, fill.operands[1:])
                restored[table] = [saver.entry_read_into(part) for part in parts]
            case _:
                return
    entries = [entry for pair in restored.values() for entry in pair]
    if not entries or not all(entry and entry.key in checkpoint for entry in entries):
        return
    for table, pair in restored.items():
        graph.set_op_type(table, "HashTableV2")
        with Edit(graph, rule="embed_vocabularies") as b:
            contents = [b.constant(read_entry(checkpoint, entry)) for entry in pair if entry]
            fill = b.native_node("InitializeTableV2", [table.output, *contents], {})
            b.keep(fill)
        graph.pin(fill, SET_UP)
    for pin in model.envelope.pins(references.SAVER, references.FILENAME):
        graph.unpin(pin)
    freeze.sweep(model)
    model.forget_types(notes_hold=True)


def _origin(path: Value) -> Node:
    """Where a path comes from. TensorFlow 2's loader hands it over in a variable."""
    node = state.before_identities(path).node
    if node.op_type == "ReadVariableOp" and (handle := node.inputs[0]):
        match [writer.inputs[1] for writer in handle.consumers if writer.op_type in state.ASSIGNMENTS]:
            case [Value() as assigned]:
                return state.before_identities(assigned).node
    return node


def _open(model: Model, origin: Node, assets: dict[Node, str], fill: Node, notes: list[str]) -> tuple[str, bytes]:
    """The file's name, as messages give it, and its contents."""
    if origin in assets:
        path = (model.path.parent if model.path else Path()) / _ASSETS / assets[origin]
        if saved_model := saved_model_of(model):
            if (piece := saved_model.files.get(f"{_ASSETS}/{assets[origin]}")) is None:
                raise GirError(f"the vocabulary {path} is missing; the SavedModel needs that file among its assets")
            return str(path), storage.read(piece)
    else:
        named = origin.operands[0] if isinstance(origin.op, Input) and origin.operands else origin.output
        tensor = named.op.tensor if isinstance(named.op, Constant) else named.tensor
        if tensor is None or tensor.size != 1:
            raise GirError(
                f"{fill.title!r} reads a vocabulary whose path only {origin.title!r} gives; use --set to fix it"
            )
        path = Path(os.fsdecode(tensor.numpy().item()))
    if (found := _beside_model(model, path)) is None:
        raise GirError(
            f"{fill.title!r} fills a table from {path}; put that file in the model's folder, since gir reads no other"
        )
    notes.append(f"the vocabulary {found} was read, and is now part of the model")
    with files.reading(f"the vocabulary {found}"):
        return str(found), storage.read(files.read(found))


def _beside_model(model: Model, named: Path) -> Path | None:
    """A model that could name any file could have a secret copied into the result."""
    if model.path is None:
        return None
    home = model.path.parent
    candidates = (named, home / named, home / named.name, home / _ASSETS / named.name)
    return next((p for p in candidates if os.path.isfile(p) and files.real(p).is_relative_to(files.real(home))), None)


def _columns(text: bytes, attrs: dict[str, Any], table: FixedTable) -> Iterator[Tensor]:
    """The keys and the values, as TensorFlow reads them: it trims a carriage return off each line, and nothing else."""
    lines = [line.removesuffix(b"\r") for line in text.split(b"\n")]
    if len(lines) > 1 and not lines[-1]:
        lines.pop()
    wanted, offset = attrs["vocab_size"], attrs["offset"]
    if wanted > len(lines):
        raise ValueError(f"the model expects {wanted} lines, and it has {len(lines)}")
    lines = lines if wanted < 0 else lines[:wanted]
    if b"" in lines:
        raise ValueError(f"line {lines.index(b'') + 1} is empty, which TensorFlow refuses too")
    for index, dtype in ((attrs["key_index"], table.key_dtype), (attrs["value_index"], table.value_dtype)):
        if index == _LINE_NUMBER:
            yield Tensor.of(np.arange(len(lines)) + offset, dtype)
        else:
            items = _fields(lines, index, os.fsencode(attrs["delimiter"]), dtype)
            array = np.array(list(items), dtype.numpy)
            # Of the numbers that a file spells out, TensorFlow offsets only those of 32 bits.
            yield Tensor.of(array + offset if dtype is dtypes.int32 else array, dtype)


def _fields(lines: list[bytes], index: int, delimiter: bytes, dtype: DType) -> Iterator[Any]:
    parse: Callable[[bytes], Any] = int if dtype.is_integer else float if dtype.is_float else bytes
    for number, line in enumerate(lines, 1):
        try:
            yield parse(line if index == _WHOLE_LINE else line.split(delimiter)[index])
        except IndexError:
            raise ValueError(f"line {number} has no column {index}") from None
        except ValueError:
            raise ValueError(f"line {number} does not hold a number where the model expects one") from None


def _constant(graph: Graph, tensor: Tensor, name: str) -> Value:
    node = tf.make_constant(tensor)
    node.name = graph.fresh_name(name)
    return graph.add(node).output


def _fill_from(node: Node, handle: Value, keys: Tensor, values: Tensor) -> None:
    graph = node.graph
    graph.set_op_type(node, _FILLS[node.op_type])
    graph.set_attrs(node, dict.fromkeys(node.attrs) | {"Tkey": keys.dtype, "Tval": values.dtype})
    graph.set_inputs(node, [handle, *(_constant(graph, tensor, f"{node.name}/entries") for tensor in (keys, values))])


def _drop_path(graph: Graph, asset: Node, filename: str) -> None:
    """Remove the input for an asset's path, and the variable that holds it. Other readers get a constant."""
    assignments = [node for node in asset.output.consumers if node.op_type == "AssignVariableOp"]
    variables = [node.inputs[0].node for node in assignments if node.inputs[0]]
    reads = [node for variable in variables for node in variable.output.consumers if node not in assignments]
    is_output = any(pin.role == "output" for node in (asset, *reads) for pin in node.pins)
    if is_output or any(node.op_type not in ("ReadVariableOp", *state.INITIALIZATION_TESTS) for node in reads):
        return
    for node in (asset, *reads):
        if uses := [use for use in node.output.uses if use[0] not in assignments]:
            held = f"{_ASSETS}/{filename}".encode() if node.op_type not in state.INITIALIZATION_TESTS else True
            graph.redirect(node.output, _constant(graph, Tensor.of(held), node.name), uses)
    for node in (*reads, *assignments, *variables, asset):
        for follower in list(node.followers or ()):
            graph.set_controls(follower, [other for other in follower.controls if other is not node])
        graph.remove(node)
