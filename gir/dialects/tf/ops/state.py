"""Variables and tables: how the graph spells them, and which nodes stand for the same one."""

from __future__ import annotations

from collections.abc import Hashable

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.slicing import read_subscript
from gir.dialects.tf.dialect import tf
from gir.dialects.tf.format import codec
from gir.dialects.tf.format.checkpoint import Entry
from gir.dtypes import DType
from gir.errors import require
from gir.ir.attributes import ShapeAttr
from gir.ir.model import Model
from gir.ir.node import STRUCTURAL, Node, Value
from gir.ir.types import Kind, Type
from gir.ops.elementwise import Add, Sub
from gir.ops.indexing import Gather
from gir.ops.scatter import GatherND, ScatterND
from gir.ops.shapes import Shape
from gir.ops.state import InspectVariable, ReadVariable, Variable, WriteRows, WriteSlice, WriteVariable

VARIABLES = tf.variable_op_types
FIXED_TABLES = frozenset({"HashTable", "HashTableV2"})
STATE = VARIABLES | FIXED_TABLES
ASSIGNMENTS = frozenset({"Assign", "AssignVariableOp"})
INITIALIZATION_TESTS = frozenset({"VarIsInitializedOp", "IsVariableInitialized"})

_ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"  # As a shared name, it asks for a resource that is not shared.


def variables_of(model: Model) -> list[Node]:
    return [node for node in model.graph.nodes if node.op_type in VARIABLES]


def declared_shape(variable: Node) -> ShapeAttr:
    shape = variable.attrs.get("shape")
    # The oldest form wrote [] for any shape.
    is_known = isinstance(shape, ShapeAttr) and (shape.dims != () or variable.op_type != "Variable")
    return shape if is_known and shape is not None else ShapeAttr(None)


def gives_state(node: Node) -> bool:
    """Whether it may hand out a variable, a table, a queue or the like. Of an unknown operator, that is assumed."""
    if (signature := tf.signature(node.op_type)) is None:
        return node.domain != STRUCTURAL
    return "shared_name" in signature.attr_kinds or node.op_type.startswith("Anonymous")


def name_anonymous_table(node: Node) -> None:
    """Have it give the same table on every run. Otherwise only a loader that holds on to its handle can use it."""
    if node.op_type.startswith("Anonymous") and "HashTable" in node.op_type:
        graph = node.graph
        graph.set_op_type(node, node.op_type.removeprefix("Anonymous") + "V2")
        graph.set_attrs(node, {"shared_name": f"table/{graph.name}/{node.name}"})


def state_key(node: Node) -> Hashable:
    """Equal for nodes that give access to the same variable or table."""
    name = node.attrs.get("shared_name", "")
    is_shared = name != _ANONYMOUS and (name or node.op_type == "VarHandleOp")
    return (node.attrs.get("container", ""), name) if is_shared else node


def handle_inputs(node: Node) -> list[Value]:
    """The inputs through which a node can change state."""
    ports = zip(node.inputs, tf.input_types(node), strict=False)
    return [value for value, kind in ports if value is not None and kind.kind in (Kind.RESOURCE, Kind.REFERENCE)]


def before_identities(value: Value) -> Value:
    seen = set()
    while value.node.op_type in ("Identity", "IdentityN", "RefIdentity") and value not in seen:
        seen.add(value)
        inputs = value.node.inputs
        value = (inputs[value.index] if value.index < len(inputs) else None) or value
    return value


def entry_of(model: Model, variable: Node) -> Entry | None:
    """Where the variable's value is kept, once the saver has been read."""
    entry: Entry | None = (model.envelope.restored or {}).get(state_key(variable)) if model.envelope else None
    return entry


@tf.views(*VARIABLES)
def _variable(n: Reading) -> View:
    n.ignore("shape", "container", "shared_name", "debug_name", "allowed_devices")
    require(isinstance(n["dtype"], DType), "its dtype attribute is not an element type")
    readers = (reader for reader, _ in n.node.output.uses if reader.op_type == "Assign")
    is_reshaped = any(reader.attrs.get("validate_shape") is False for reader in readers)
    holds = Type(n["dtype"], None if is_reshaped else codec.symbolic_shape(declared_shape(n.node)))
    key = state_key(n.node)
    shared_as = "/".join(filter(None, key)) if isinstance(key, tuple) else None
    return (Variable(holds, n.node.op_type != "VarHandleOp", shared_as),)


@tf.views("ReadVariableOp")
def _read(n: Reading) -> View:
    dtype = n["dtype"]
    require(isinstance(dtype, DType) and dtype not in (dtypes.variant, dtypes.resource), "it does not read a tensor")
    return ReadVariable(dtype), n[0]


@tf.views("ResourceGather")
def _gather(n: Reading) -> View:
    n.ignore("dtype", "validate_indices")
    require(n["batch_dims"] >= 0, "its batch axes count from the end")
    return InspectVariable(Gather(n["batch_dims"], batch_dims=n["batch_dims"])), *n.inputs


tf.reads(InspectVariable(GatherND()), "ResourceGatherNd", ignoring="dtype")
tf.views("VariableShape")(lambda n: (InspectVariable(Shape(n["out_type"])), n[0]))

_CHECKS = "dtype use_locking validate_shape"
tf.reads(WriteVariable, *ASSIGNMENTS, ignoring=_CHECKS)
for _update in (Add(), Sub()):
    tf.reads(WriteVariable(_update), f"Assign{_update.name}", f"Assign{_update.name}VariableOp", ignoring=_CHECKS)
for _name in ("Update", "Add", "Sub", "Max", "Min"):
    _scatter = ScatterND("none" if _name == "Update" else _name.lower())
    tf.reads(WriteRows(_scatter), f"Scatter{_name}", f"ResourceScatter{_name}", ignoring=_CHECKS)
    tf.reads(WriteVariable(_scatter), f"ScatterNd{_name}", f"ResourceScatterNd{_name}", ignoring=_CHECKS)


@tf.views("StridedSliceAssign", "ResourceStridedSliceAssign")
def _assign_slice(n: Reading) -> View:
    return WriteSlice(part=read_subscript(n)), n[0], n[1], n[2], n[4]
