"""Finding what a table holds, from wherever it is read."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from gir.errors import Decline, GirError, require
from gir.evaluate import interpreter
from gir.ir.model import Model
from gir.ir.node import Node, Value
from gir.ops.control import Call, Conditional, Loop
from gir.ops.sources import Identity, Input
from gir.ops.tables import FillTable, FixedTable


class Tables:
    """Those of one model."""

    def __init__(self) -> None:
        self._fills: dict[Hashable, list[Node]] | None = None
        self._entries: dict[Hashable, dict[Any, Any]] = {}

    def read_by(self, reader: Node) -> dict[Any, Any]:
        table = _table_behind(reader.operands[0])
        require(table is not None, "its table may change, or is chosen while the model runs")
        if table not in self._entries:
            if self._fills is None:
                self._fills = _fills_of(reader.graph.model)
            require(table in self._fills, "its table is not filled by the model")
            entries, *others = map(_entries_of, self._fills[table])
            require(all(other == entries for other in others), "its table is filled in several ways")
            self._entries[table] = entries
        return self._entries[table]


def _fills_of(model: Model) -> dict[Hashable, list[Node]]:
    fills: dict[Hashable, list[Node]] = {}
    for node in model.nodes():
        if isinstance(node.op, FillTable):
            fills.setdefault(_table_behind(node.operands[0]), []).append(node)
    return fills


def _entries_of(fill: Node) -> dict[Any, Any]:
    parts = fill.operands[1:]
    try:
        arrays = [
            part.array() if part.tensor is not None else interpreter.run(fill.graph, {}, [part])[0] for part in parts
        ]
    except GirError:
        raise Decline("its table is filled with something other than constants") from None
    keys, values = (array.reshape(-1).tolist() for array in arrays)
    entries = dict(zip(keys, values, strict=True))
    if len(entries) < len(keys):
        for key, value in zip(keys, values, strict=True):
            require(entries[key] == value, f"its table gives the key {key!r} two values, which the runtime refuses too")
    return entries


def _table_behind(handle: Value) -> Hashable:
    """Something that is equal for all handles to one fixed table; None if this may be any other."""
    source: Value | None = handle
    while source is not None and not source.fed:
        if isinstance(op := source.op, FixedTable):
            return op.shared_as or source
        source = _passed_from(source)
    return None


def _passed_from(value: Value) -> Value | None:
    """The value that this one only hands on: into a body, or through a loop."""
    op, node, owner = value.op, value.node, value.node.graph.owner
    source: Value | None = None
    if isinstance(op, Identity):
        source = node.operands[0]
    elif isinstance(op, Loop) and value.index in op.invariants():
        source = node.operands[2 + value.index]
    elif isinstance(op, Input) and owner is not None:
        position = node.graph.inputs.index(value)
        if isinstance(owner.op, Call | Conditional):
            source = owner.operands[owner.op.selectors + position]
        elif isinstance(owner.op, Loop) and not owner.op.header:
            source = _passed_from(owner.outputs[position])
    return source
