"""Moving an ONNX model to another opset."""

from __future__ import annotations

from gir import dtypes
from gir.dialects.onnx.dialect import NEGATIVE_AXES_SINCE, Schema, onnx
from gir.errors import Decline, GirError, require
from gir.ir import checker
from gir.ir.graph import Graph
from gir.ir.model import NEWEST_OPSET, OLDEST_OPSET, Model
from gir.ir.node import Node, Value
from gir.ir.types import Kind
from gir.ops.base import Op, Opaque
from gir.ops.sources import Constant
from gir.passes.manager.context import Context
from gir.passes.manager.registry import graph_pass
from gir.passes.translate.refusals import Unsupported, worded
from gir.rewrite.edit import Edit
from gir.text import listed

# Versions at which an operator's meaning changed, though its old spelling stayed valid.
_CHANGED_MEANING = {"GridSample": 20, "GroupNormalization": 21, "RoiAlign": 16, "Resize": 11, "Dropout": 12}
_CHANGED_MEANING |= {"Gemm": 29, "MeanVarianceNormalization": 29}


@graph_pass(dialect="onnx")
def set_opset(context: Context, *, version: int) -> None:
    """Move the model to this opset, respelling each operator whose definition differs there."""
    model = context.model
    old = model.opsets.get("", version)
    if version != old and not OLDEST_OPSET <= version <= NEWEST_OPSET:
        raise GirError(f"gir moves models to opsets {OLDEST_OPSET} to {NEWEST_OPSET}, not {version}")
    meanings = {node: (node.op, node.operands, node.inputs) for node in model.nodes() if not node.domain}
    were_invalid = {node for node in model.nodes() if checker.invalidity(node)}
    ran = set(filter(_runs, meanings))
    model.opsets[""] = version
    unsupported: dict[Node, str] = {}

    def move(graph: Graph) -> None:
        graph.edited = True
        for node in graph.sorted():
            for subgraph in node.subgraphs:
                move(subgraph)
            if not node.alive or node not in meanings:
                continue
            is_same = _means_the_same(node, old, version)
            # One that the runtime has no kernel for may have run by the body in its schema.
            if not (is_same and (version == old or _runs(node))):
                op, operands, inputs = meanings[node]
                current = dict(zip(inputs, node.inputs, strict=True))
                try:
                    _respell(node, op, [current.get(value, value) for value in operands])
                except Decline as reason:
                    if node in ran or not is_same:
                        unsupported[node] = worded(reason, node, model)

    for graph in (model.graph, *model.functions.values()):
        move(graph)
    model.forget_types(notes_hold=True)
    for node in model.nodes():
        if node not in unsupported and node not in were_invalid and (reason := checker.invalidity(node)):
            unsupported[node] = reason
    if unsupported:
        raise Unsupported(unsupported)
    schemas = {node.op_type: onnx.schema_of(node) for node in model.nodes() if not node.domain}
    if lacking := sorted(op_type for op_type, schema in schemas.items() if schema and not schema.has_kernel):
        context.note(f"ONNX Runtime has no kernel for {listed(lacking, quote=False)} in opset {version}")


def lacking_in(model: Model, opset: int) -> list[Node]:
    """The nodes that gir does not model, and whose operators that opset does not have as they are."""
    old = model.opsets.get("", opset)
    opaque = (node for node in model.nodes() if not node.domain and isinstance(node.op, Opaque))
    return [node for node in opaque if not _means_the_same(node, old, opset)]


def _runs(node: Node) -> bool:
    """Whether it is valid at the model's opset, and the runtime takes it there."""
    schema = onnx.schema_of(node)
    if checker.invalidity(node) or any(not limit.runs for limit in onnx.kernels.limits_on(node)):
        return False
    ports = schema.variables(node.inputs) if schema else []
    known = [(variable, t.dtype) for variable, t in ports if t.kind is Kind.TENSOR and t.dtype is not dtypes.unknown]
    return schema is None or all(schema.runs_on(*port) for port in known)


def _means_the_same(node: Node, old: int, new: int) -> bool:
    before, after = (onnx.schema(node.op_type, "", opset) for opset in (old, new))
    if before is None or after is None or after.deprecated:
        return before is None
    if before.since == after.since:
        return True
    if new < NEGATIVE_AXES_SINCE <= old and not isinstance(node.op, Opaque) and _may_count_from_end(node):
        return False
    if min(old, new) < _CHANGED_MEANING.get(node.op_type, 0) <= max(old, new):
        return False
    if node.attrs.get("ceil_mode") and new < 22 <= old:  # The last window may then start in the padding.
        return False
    return spelled_alike(node, before, after)


def _may_count_from_end(node: Node) -> bool:
    axes = [node.attrs.get("axis", 0), *node.attrs.get("axes", ())]
    return min(axes) < 0 or node.op_type == "Gather"


def spelled_alike(node: Node, before: Schema, after: Schema) -> bool:
    return (
        len(before.inputs) == len(after.inputs)
        and set(after.required) <= {position for position, value in enumerate(node.inputs) if value}
        and len(before.outputs) == len(after.outputs)
        and node.attrs.keys() <= after.attr_kinds.keys()
        and all(after.defaults.get(name, default) == default for name, default in before.defaults.items())
        and (node.op_type != "Split" or ("num_outputs" in before.attr_kinds) == ("num_outputs" in after.attr_kinds))
    )


def _respell(node: Node, op: Op, operands: list[Value | None]) -> None:
    if isinstance(op, Opaque):
        raise Decline(f"its definition differs in that opset, and {op.reason}")
    with Edit(node.graph, node, "set_opset", lowering=True) as edit:
        edit.changes_types = True  # The old node can no longer be read, so there is nothing to check against.
        results = [edit.constant(op.tensor)] if isinstance(op, Constant) else edit.results(op, *operands)
        require(not any(value.used for value in node.outputs[len(results) :]), "a later result of it is used")
        for value, result in zip(node.outputs, results, strict=False):
            require(value.type.kind is result.type.kind, f"that opset cannot make such a {value.type.kind.value}")
            edit.replace(value, result)
