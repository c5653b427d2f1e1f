"""Reading from a saver where each variable's value is kept, and building a saver."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, cast

from gir import dtypes
from gir.dialects.nesting import nesting_of
from gir.dialects.tf.format import codec, references
from gir.dialects.tf.format.checkpoint import VALUE_SUFFIX, Checkpoint, Entry, ValuesByName, read_entry
from gir.dialects.tf.format.envelope import meta_graph_of
from gir.dialects.tf.format.references import FILENAME, INITIALIZER, MACHINERY, SAVER, VARIABLE
from gir.dialects.tf.ops import state
from gir.errors import GirError
from gir.ir.graph import Graph
from gir.ir.model import Model
from gir.ir.node import Node, Value
from gir.ir.tensor import Tensor
from gir.ir.traversal import ancestors
from gir.ir.types import Type
from gir.rewrite.edit import Edit

RESTORES = frozenset({"RestoreV2", "RestoreSlice", "Restore"})
SAVES = frozenset({"SaveV2", "SaveSlices", "Save", "MergeV2Checkpoints"})
_MAX_CALL_DEPTH = 8
_SAVER_V2 = 2


class Restoration:
    """What a model's restore op does, found by following it from each stored tensor to the variable that gets it."""

    def __init__(self, model: Model) -> None:
        self.entries: dict[Hashable, Entry] = {}
        self.others: set[Hashable] = set()  # State that it sets in any other way.
        self.assignments: list[Node] = []
        self._graph, self._nesting = model.graph, nesting_of(model)
        self._read: dict[Value, Entry] = {}
        self._followed: set[tuple[Graph, tuple[Value, ...]]] = set()
        self.roots = _restore_ops(model)
        for root in self.roots:
            needed = ancestors([root])
            self._follow([node for node in model.graph.nodes if node in needed], {}, 0)

    def _follow(self, nodes: Iterable[Node], arguments: Mapping[Value, Value], depth: int) -> None:
        def source(value: Value) -> Value:
            value = state.before_identities(value)
            return arguments.get(value, value)

        for node in nodes:
            if not node.inputs or node.op_type in ("Identity", "ReadVariableOp", *state.INITIALIZATION_TESTS):
                continue
            inputs = [source(value) for value in node.inputs if value is not None]
            if (callee := self._nesting.callee(node)) is not None and depth < _MAX_CALL_DEPTH:
                if (call := (callee.body, tuple(inputs))) not in self._followed:
                    self._followed.add(call)
                    self._follow(callee.body.nodes, dict(zip(callee.body.inputs, inputs, strict=False)), depth + 1)
            elif node.op_type in state.ASSIGNMENTS and len(inputs) == 2 and (entry := self._entry(*inputs)) is not None:
                self.entries.setdefault(state.state_key(inputs[0].node), entry)
                self.assignments.append(node)
            else:
                self.others.update(state.state_key(source(value).node) for value in state.handle_inputs(node))

    def _entry(self, variable: Value, stored: Value) -> Entry | None:
        is_variable = variable.node.op_type in state.VARIABLES and variable.node.graph is self._graph
        match stored.node.op_type, stored.node.inputs:
            case "Reshape", (Value() as whole, Value() as shape) if shape.tensor and min(shape.ints(), default=0) >= 0:
                entry = self._entry(variable, state.before_identities(whole))
                return entry and entry._replace(shape=shape.ints())
        if not is_variable or stored.node.op_type not in RESTORES:
            return None
        if stored not in self._read:
            self._read.update(zip(stored.node.outputs, _entries_read_by(stored.node), strict=False))
        return self._read.get(stored)


def _restore_ops(model: Model) -> list[Node]:
    envelope = meta_graph_of(model)
    pin = envelope.references.get((SAVER, envelope.shell.message.saver_def.restore_op_name))
    if pin is not None and pin.node is not None:
        return [pin.node]
    return [node for node in model.graph.nodes if node.name.endswith("/restore_all")]


def entry_read_into(value: Value) -> Entry | None:
    """Where the checkpoint keeps a result of a restore op."""
    entries = _entries_read_by(value.node) if value.node.op_type in RESTORES else []
    return entries[value.index] if entries else None


def _entries_read_by(restore: Node) -> list[Entry]:
    columns = []
    for value in restore.inputs[1:3]:
        node = value and state.before_identities(value).node
        tensor = node.attrs.get("value") if node and node.op_type == "Const" else None
        if not (isinstance(tensor, Tensor) and tensor.dtype is dtypes.string and tensor.size == len(restore.outputs)):
            return []
        columns.append([text.decode(errors="surrogateescape") for text in tensor.numpy().flat])
    return [Entry(*row) for row in zip(*columns, strict=True)]


def variable_defs(model: Model, keys: Iterable[str] = references.VARIABLE_COLLECTIONS) -> dict[Node, Any]:
    """The `VariableDef` of each variable in these collections."""
    envelope = meta_graph_of(model)
    described = (item for key in keys for item in references.collected_messages(envelope.shell.message, key))
    pins = ((envelope.references.get((VARIABLE, item.variable_name)), item) for item in described)
    return {pin.node: item for pin, item in pins if pin and pin.node and pin.node.op_type in state.VARIABLES}


def match_by_name(model: Model, variables: Iterable[Node]) -> None:
    """Match variables as TensorFlow's default saver would, if the model has none, or if values were given by name."""
    envelope, checkpoint = meta_graph_of(model), model.checkpoint
    by_name = not envelope.restored or isinstance(checkpoint, ValuesByName)
    if checkpoint is None or envelope.restored is None or not by_name:
        return
    described = variable_defs(model)
    for variable in variables:
        entry = Entry(variable.name)
        if entry.key not in checkpoint and variable in described:
            part = described[variable].save_slice_info_def
            extents = ":".join(f"{start},{size}" for start, size in zip(part.var_offset, part.var_shape, strict=False))
            entry = Entry(part.full_name, " ".join([*map(str, part.full_shape), extents]))
        if entry.key in checkpoint:
            envelope.restored[state.state_key(variable)] = entry


def stored_value(model: Model, variable: Node) -> Tensor | None:
    """The variable's value, if the model has a checkpoint that should hold it."""
    entry, checkpoint = state.entry_of(model, variable), model.checkpoint
    if (assigned := model.envelope.assigned.get(state.state_key(variable))) is not None:
        return checked(variable, assigned)
    if entry is None or checkpoint is None:
        return None
    if entry.key not in checkpoint:
        raise absent(model, variable, entry.key)
    return checked(variable, read_entry(checkpoint, entry))


def checked(variable: Node, tensor: Tensor) -> Tensor:
    if variable.op_type in state.VARIABLES:
        name, dtype = variable.name, codec.port_type(variable.attrs.get("dtype")).dtype
        declared = Type(dtype, codec.symbolic_shape(state.declared_shape(variable)))
        if declared.contradicts(tensor.type):
            raise GirError(f"the variable {name!r} is a {declared}, but the value given for it is a {tensor.type}")
    return tensor


def absent(model: Model, variable: Node, key: str = "") -> GirError:
    checkpoint = model.checkpoint
    where = f"the checkpoint {checkpoint.prefix}" if isinstance(checkpoint, Checkpoint) else "the values given"
    under = f" (as {key!r})" if key and key != variable.name else ""
    return GirError(
        f"the variable {variable.name!r} is not in {where}{under}; use the checkpoint that was saved with this graph"
    )


def adopt(model: Model, restore: Node) -> None:
    """Describe the saver of a bare GraphDef, whose nodes have the names that TensorFlow gives them."""
    scope = restore.name.removesuffix("restore_all")
    prefix, saved = (model.graph.find_value(scope + name) for name in ("Const", "control_dependency"))
    if prefix is None or saved is None:
        raise GirError(f"the model needs what {restore.name!r} restores; give its metagraph, or --input_saver")
    describe(model, prefix, saved, restore)


def describe(model: Model, prefix: Value, saved: Value, restore: Node) -> None:
    """Make these the model's saver: what is fed the prefix, what is fetched to save, and what is run to restore."""
    saver = meta_graph_of(model).shell.message.saver_def
    saver.filename_tensor_name = references.refer(model, FILENAME, prefix)
    saver.save_tensor_name = references.refer(model, SAVER, saved)
    saver.restore_op_name = references.refer(model, SAVER, restore)
    saver.version, saver.max_to_keep, saver.keep_checkpoint_every_n_hours = _SAVER_V2, 5, 10000


def store(model: Model, values: Mapping[Node, Tensor]) -> None:
    """Give variables these values, under keys of their own. The saver must have been read."""
    earlier, added = model.checkpoint or {}, {}
    for variable, tensor in values.items():
        stem, suffix = variable.name, VALUE_SUFFIX if model.envelope.lifted else ""
        while (key := stem + suffix) in earlier:
            stem += ".new"
        added[key], model.envelope.restored[state.state_key(variable)] = tensor, Entry(key)
    model.checkpoint = ChainMap(added, cast("dict[str, Tensor]", earlier))


def add_saver(model: Model) -> None:
    """Build a saver for the variables that have entries, under the keys that they had."""
    entries: dict[Entry, Node] = {}
    for node in state.variables_of(model):
        if (entry := state.entry_of(model, node)) is not None and not node.controls:
            entries[entry] = node
            stored_value(model, node)  # Refuse now what the loader would.
    if not entries:
        return
    with Edit(model.graph, rule="add_saver") as b:

        def named(name: str, node: Node) -> Node:
            b.keep(node, f"save/{name}", exact=False)
            return node

        def text(name: str, data: Any) -> Value:
            return named(name, b.adopt(b.constant(data, dtypes.string)).node).output

        prefix = text("Const", "model")
        keys = [entry.key.encode(errors="surrogateescape") for entry in entries]
        parts = [entry.part.encode(errors="surrogateescape") for entry in entries]
        operands = [prefix, text("tensor_names", keys), text("shape_and_slices", parts)]
        variables = [node.output for node in entries.values()]
        if untyped := [node.name for node in entries.values() if "dtype" not in node.attrs]:
            raise GirError(f"the variable {untyped[0]!r} has no dtype, so it cannot be saved")
        types = tuple(node.attrs["dtype"] for node in entries.values())
        reads = [
            named("read", b.native("ReadVariableOp", x, dtype=dtype).node).output if x.dtype is dtypes.resource else x
            for x, dtype in zip(variables, types, strict=True)
        ]
        saved = named("control_dependency", b.native("Identity", prefix).node)
        saved.controls = (named("SaveV2", b.native_node("SaveV2", operands + reads, {})),)
        stored = named("RestoreV2", b.native_node("RestoreV2", operands, {"dtypes": types}))
        values = [
            value if entry.shape is None else b.native("Reshape", value, b.constant(entry.shape))
            for entry, value in zip(entries, stored.outputs, strict=True)
        ]
        assignments = [named("Assign", assign(b, x, value)) for x, value in zip(variables, values, strict=True)]
        restore = named("restore_all", group(b, assignments))
    describe(model, prefix, saved.output, restore)
    _collect(model, {x: read for x, read in zip(variables, reads, strict=True) if read is not x})


def _collect(model: Model, reads: Mapping[Value, Value]) -> None:
    """List these variables in a collection. TensorFlow 2 knows of no others, and would save the model without them."""
    listed = {state.state_key(node) for node in variable_defs(model)}
    reads = {x: read for x, read in reads.items() if state.state_key(x.node) not in listed}
    if reads and not model.envelope.has_object_graph:
        with Edit(model.graph, rule="add_saver") as b:
            b.keep(nothing := group(b, ()), "save/no_initializer", exact=False)
        meta_graph_of(model).shell.message.collection_def["variables"].bytes_list.value.extend(
            codec.messages.VariableDef(
                variable_name=references.refer(model, VARIABLE, x),
                initializer_name=references.refer(model, INITIALIZER, nothing),
                snapshot_name=references.refer(model, MACHINERY, read),
                is_resource=True,
            ).SerializeToString()
            for x, read in reads.items()
        )


def assign(b: Edit, variable: Value, value: Value) -> Node:
    if variable.dtype is dtypes.resource:
        return b.native_node("AssignVariableOp", [variable, value], {})
    return b.native_node("Assign", [variable, value], {"validate_shape": variable.type.static_shape is not None})


def group(b: Edit, nodes: Iterable[Node]) -> Node:
    node = b.native_node("NoOp", [], {})
    node.controls = tuple(nodes)
    return node
