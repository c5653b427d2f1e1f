"""Guessing the outputs of a TensorFlow graph that declares none. Reports and `verify` do so; no rewrite does."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from gir import dtypes
from gir.dialects.nesting import nesting_of
from gir.ir.graph import Graph
from gir.ir.node import Node, Value
from gir.ir.traversal import ancestors, reach
from gir.ir.types import Kind
from gir.ops.shapes import Fill
from gir.ops.sources import Constant, Input

_NEVER_OUTPUTS = {"Const", "Assign", "NoOp", "Placeholder"}
# What training, checking, logging and saving add to a graph, by scope and by operator.
_SCOPES = (
    "gradients|gradient_tape|AssignMovingAvg|Initializer|zero_fraction|save|assert_[a-z_]+|report_uninitialized_[a-z_]+"
)
_CHORE_NAME = rf"(^|/)({_SCOPES})(_\d+)?/|^saver_filename$"
_CHORE_OP_TYPE = r"^Assign|Apply[A-Z]|^Assert$|^Scatter(Add|Sub|Update)$|Initialized|Summary|CrossEntropy"
_LAYER = "MatMul|Conv|Gather|Einsum|LSTM|GRU"
# Sinks that lead here are a training graph's housekeeping, and running them would change variables.
_HOUSEKEEPING = ("Restore", "Assign", "Apply", "ResourceApply")
_WRITES_FILES = re.compile(r"Save|MergeV2Checkpoints|WriteFile|Create\w+Writer|\w*DatasetToTFRecord|SnapshotDataset")


def is_chore(node: Node) -> bool:
    return bool(re.search(_CHORE_NAME, node.name) or re.search(_CHORE_OP_TYPE, node.op_type))


def unconsumed_nodes(graph: Graph) -> list[Node]:
    """What the original `summarize_graph` calls possible outputs."""
    return [node for node in graph.sinks() if node.op_type not in _NEVER_OUTPUTS]


def likely_outputs(graph: Graph) -> list[Value]:
    """The last values computed from the inputs and the weights, once training, logging and saving are set aside."""
    inputs = [value.node for value in graph.inputs]
    chores = _downstream(filter(is_chore, graph.nodes))
    if any("Apply" in node.op_type or "gradients/" in node.name for node in chores):
        # An input that reaches no layer of a training graph holds labels, and what reads it is a loss or a metric.
        features = ancestors(n for n in graph.nodes if n not in chores and re.search(_LAYER, n.op_type))
        if not features.isdisjoint(inputs):
            chores |= _downstream(node for node in inputs if node not in features)
    ends = [
        node
        for node in graph.nodes
        if node not in chores
        and node.outputs
        and node.op_type not in {*_NEVER_OUTPUTS, *graph.dialect.variable_op_types, "ReadVariableOp"}
        and all(reader in chores or not reader.outputs for value in node.outputs for reader, _ in value.uses)
        and not _is_control_flow_leftover(node)
    ]
    variables = (node for node in graph.nodes if node.op_type in graph.dialect.variable_op_types)
    # A branch or a loop has a result for all that it computes, wanted or not. Those of interest are usually read.
    own_work = {node for node in ends if not node.op.joins and node.op.frame_step == 0 and not _only_reads_shapes(node)}
    for wanted in (_downstream(inputs), _downstream(variables), own_work):
        ends = [node for node in ends if node in wanted] or ends
    return [node.output for node in ends]


def answers_among(graph: Graph, pinned: Collection[Value]) -> list[Value]:
    housekeeping = _downstream(node for node in graph.nodes if node.op_type.startswith(_HOUSEKEEPING))
    housekeeping.update(reach(file_writers(graph), Node.successors))  # A saver's result only waits for its writer.
    candidates = pinned or [value for node in graph.sinks() for value in node.outputs]
    values = [value for value in candidates if value.node not in housekeeping and holds_numbers(value)]
    return [value for value in values if not isinstance(value.op, Constant | Input)] or values


def file_writers(graph: Graph) -> list[Node]:
    """Its nodes that write a file when they run, themselves or in a function."""
    model, callers = graph.model, defaultdict(list)
    named_by = nesting_of(model).functions_named_by
    for node in model.nodes() if model.functions else ():
        for name in named_by(node):
            callers[model.functions.get(name)].append(node)
    writers = (node for node in model.nodes() if _WRITES_FILES.match(node.op_type))
    return [node for node in reach(writers, lambda node: callers.pop(node.graph, ())) if node.graph is graph]


def holds_numbers(value: Value) -> bool:
    """A batch norm's other results are scratch space."""
    scratch = value.index and value.node.op_type.startswith("FusedBatchNorm") and "Grad" not in value.node.op_type
    return value.type.kind is Kind.TENSOR and value.dtype not in (dtypes.resource, dtypes.variant) and not scratch


def _downstream(nodes: Iterable[Node]) -> set[Node]:
    """The nodes and all that is computed from their results."""
    return set(reach(nodes, lambda node: (reader for value in node.outputs for reader, _ in value.uses)))


def _only_reads_shapes(node: Node) -> bool:
    return node.output.symbolic is not None or isinstance(node.op, Fill)


def _is_control_flow_leftover(node: Node) -> bool:
    """TF1 control flow leaves pivots that nothing reads, and nothing inside a loop can be fetched."""
    is_pivot = node.op_type == "Identity" and any(value and value.op.branches for value in node.inputs)
    return node.op.branches or is_pivot or node.frame_depth > 0
