"""Translating a model to the other dialect: one dialect's `view`, then the other's `emit`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from gir import dtypes
from gir.errors import MISFIT, NOT_KNOWN, Decline, require
from gir.ir import checker, effects, inference
from gir.ir.graph import Graph
from gir.ir.model import Model
from gir.ir.node import MISSING, STRUCTURAL, Node, Value
from gir.ir.traversal import needed_for, reach
from gir.ir.types import Kind
from gir.ops.base import Op, Opaque
from gir.ops.control import Call, Conditional, Loop
from gir.ops.elementwise import Erf, Erfc, Gelu
from gir.ops.lists import ListOf, NewList
from gir.ops.quantized import Quantized
from gir.ops.recurrent import LSTM
from gir.ops.sequences import Content
from gir.ops.sources import Constant, Identity, Input, has_default
from gir.ops.tables import TableRead
from gir.passes.rules.fusion.activations import gelu_argument
from gir.passes.translate.complex_numbers import ComplexLowering, refusal_of_port
from gir.passes.translate.control import LoopTranslation, Translations, translate_conditional
from gir.passes.translate.element_types import held_tensor, held_type
from gir.passes.translate.infinities import masks_under_test, with_infinities
from gir.passes.translate.lists import as_stacked
from gir.passes.translate.refusals import Unsupported, worded
from gir.passes.translate.sequences import SequenceLowering
from gir.passes.translate.tables import Tables
from gir.rewrite.builder import Builder
from gir.rewrite.edit import Edit
from gir.targets import Target


class Translator:
    """Builds in an empty model what a model of another dialect computes."""

    def __init__(self, target: Model) -> None:
        self.target = target
        self.unsupported: dict[Node, str] = {}
        self._obscured: set[Node] = set()  # Less is known of their results because of a node that gir cannot read.
        self._complex = None if target.dialect.kernels.has_complex_numbers else ComplexLowering()
        self._sequences = None if target.dialect.kernels.has_lists else SequenceLowering()
        self._tables = Tables()
        self._masks: dict[Node, list[int]] = {}
        self._spelling = None
        if Quantized in target.dialect.emitters:
            from gir.passes.translate.integers import Spelling

            self._spelling = Spelling()
        self._lacks_erf = not Target(target.dialect.name).has(Erf)

    def translate(self, source: Graph, inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> None:
        """The main graph, with these inputs and outputs under these names."""
        edit = Edit(self.target.graph, rule="translate", lowering=True)
        mapped: dict[Value, Value] = {}
        for name, value in inputs.items():
            try:
                mapped[value] = _known_as(_input(edit, name, value), value)
            except Decline as reason:
                self._refuse(value.node, reason, edit, mapped)
        needed = needed_for(outputs.values(), mapped)
        self.translate_nodes(edit, (node for node in source.sorted() if node in needed), mapped)
        title = self.target.dialect.title
        for value in outputs.values():
            if value.type.kind is not Kind.TENSOR:
                self.unsupported.setdefault(value.node, f"{title} has no output that is a {value.type.kind.value}")
        for value in (*inputs.values(), *outputs.values()):
            if self._complex and value.dtype.is_complex:
                self.unsupported[value.node] = refusal_of_port(value, title)
        if self.unsupported:
            raise Unsupported(self.unsupported)
        aliases = {name for name, value in outputs.items() if inputs.get(name) is value}
        for name, value in outputs.items():
            if name not in aliases:
                edit.add_output(_shielded(edit, mapped[value]), name)
        edit.commit()
        graph = self.target.graph
        made = iter(graph.outputs)
        graph.outputs = [graph.pin(mapped[outputs[n]], "output", n) if n in aliases else next(made) for n in outputs]

    def translate_nodes(self, edit: Builder, nodes: Iterable[Node], mapped: dict[Value, Value]) -> None:
        """Add each node's results to `mapped`. A node that cannot be translated is noted, and the rest still tried."""
        nodes = list(nodes)
        gelus, inside = _spelled_gelus(nodes, mapped) if self._lacks_erf else ({}, set())
        self._masks |= masks_under_test(nodes) if self.target.dialect.kernels.saturates_sums else {}
        for node in (node for node in nodes if node not in inside):
            first_new, refused = len(edit.pending), len(self.unsupported)
            is_unread = isinstance(node.op, Opaque) and any(value.shape is None for value in node.outputs)
            if is_unread or (self._obscured and self._is_blind(node)):
                self._obscured.add(node)
            try:
                results = [edit(Gelu, mapped[gelus[node]])] if node in gelus else self._results(edit, node, mapped)
                require(not any(value.used for value in node.outputs[len(results) :]), "a later result of it is used")
                for value, result in zip(node.outputs, results, strict=False):
                    mapped.setdefault(value, _known_as(result, value))
            except (Decline, TypeError, LookupError, *MISFIT) as reason:
                if checker.strict and isinstance(reason, TypeError | LookupError) and not checker.invalidity(node):
                    raise
                self._refuse(node, reason, edit, mapped, blameless=len(self.unsupported) > refused)
            else:
                _name_after(node, edit, first_new)

    def _translate_body(
        self, outer: Translations, b: Builder, given: Translations, body: Graph, wanted: Sequence[Value]
    ) -> list[Value]:
        mapped = {value: outer[value] for value in body.captured} | dict(given)
        needed = needed_for([*wanted, *effects.unasked(body)], mapped)
        self.translate_nodes(b, (node for node in body.sorted() if node in needed), mapped)
        return [mapped[value] for value in wanted]

    def _results(self, edit: Builder, node: Node, mapped: Translations) -> list[Value]:
        op = node.op
        if isinstance(op, Opaque):
            raise Decline(op.reason)
        if isinstance(op, Constant) and not (self._complex and op.tensor.dtype.is_complex):
            require(not op.tensor.problem, op.tensor.problem)
            return [edit.constant(held_tensor(op.tensor))]
        require(not isinstance(op, Call), "its function calls itself, or is too large to be inlined")
        require(not isinstance(op, Input), "it is needed, but is not among the inputs")
        operands = [value and mapped.get(value, value) for value in node.operands]
        if isinstance(op, Conditional):
            return translate_conditional(edit, op, operands, partial(self._translate_body, mapped))
        if isinstance(op, Loop):
            return LoopTranslation(node, op, operands, partial(self._translate_body, mapped)).build(edit)
        if self._complex and self._complex.concerns(node):
            return self._complex.results(edit, node, _with_context(op, node), operands)
        if self._sequences and self._sequences.concerns(node):
            return self._sequences.results(edit, node, operands)
        if masks := self._masks.get(node):
            return [with_infinities(edit, edit(op, *operands), [operands[position] for position in masks])]
        if isinstance(op, TableRead):
            op = op.replace(entries=self._tables.read_by(node))
        if self._spelling and (results := self._spelling.results(edit, node, operands)):
            return results
        return edit.results(_with_context(op, node), *operands)

    def _is_blind(self, node: Node) -> bool:
        return any(v.node in self._obscured and v.type.static_shape is None for v in node.reads())

    def _refuse(
        self, node: Node, reason: Exception, edit: Builder, mapped: dict[Value, Value], blameless: bool = False
    ) -> None:
        # What follows a refused node often fails for that reason alone, which is not worth listing.
        operands = (mapped[value] for value in node.inputs if value in mapped)
        lacks_handle = any(v.node.op_type == MISSING and v.dtype in (dtypes.unknown, dtypes.variant) for v in operands)
        is_cause = not (lacks_handle or (NOT_KNOWN in str(reason) and self._is_blind(node)))
        dialect = node.graph.dialect
        if not blameless and (is_cause or dialect.viewer_of(node) is None or node.op_type in dialect.exclusive):
            self.unsupported[node] = worded(reason, node, self.target)
        stand_in = edit.stage(Node(MISSING, outputs=len(node.outputs), domain=STRUCTURAL))
        stand_in.inferred = True
        for value, result in zip(node.outputs, stand_in.outputs, strict=True):
            inference.assume(result, held_type(value.type, not self._complex))
            mapped[value] = result


def _spelled_gelus(nodes: Sequence[Node], given: Translations) -> tuple[dict[Node, Value], set[Node]]:
    """The argument of each, and the nodes inside them. No rule could tell one once its error function is a formula."""
    gelus: dict[Node, Value] = {}
    inside: set[Node] = set()
    for node in nodes if any(isinstance(node.op, Erf | Erfc) for node in nodes) else ():
        if (x := gelu_argument(node)) is not None:
            _, *steps = reach([node.output], partial(_operands_but, x))
            if not any(value in given for value in steps):
                gelus[node] = x
                inside.update(value.node for value in steps)
    return gelus, inside


def _operands_but(x: Value, value: Value) -> list[Value]:
    return [operand for operand in value.node.operands if operand is not x and operand.tensor is None]


def _with_context(op: Op, node: Node) -> Op:
    """The operator, told what only the nodes around it show."""
    if isinstance(op, NewList | ListOf):
        return as_stacked(node)
    if isinstance(op, LSTM):
        return op.replace(needs_last_cell=any(value.used for value in node.outputs[2:]))
    if isinstance(op, Content):
        return Content(node.output.type) if node.operands[0].type.kind is Kind.OPTIONAL else Identity()
    return op


def _input(edit: Edit, name: str, value: Value) -> Value:
    require(value.type.kind is Kind.TENSOR, f"the target has no input that is a {value.type.kind.value}")
    default = value.node.operands[0].tensor if has_default(value) else None
    kernels = edit.dialect.kernels
    default = held_tensor(default) if default and kernels.takes_defaults else None
    new = edit.input(held_type(value.type, kernels.has_complex_numbers), default)
    new.node.annotations = value.node.annotations
    edit.keep(new, name)
    return new


def _shielded(edit: Edit, value: Value) -> Value:
    is_made = value.tensor is None
    return edit(Identity, value) if is_made and edit.dialect.kernels.needs_shield(value.node) else value


def _known_as(new: Value, old: Value) -> Value:
    """What was known of a value holds for its translation, and is often more than the target's rules can tell."""
    kind = held_type(old.type, new.dtype.is_complex)
    if kind.kind is new.type.kind is Kind.TENSOR:
        require(not kind.contradicts(new.type), f"it would give a {new.type} in place of a {old.type}")
        if kind.shape is not None and new.tensor is None:
            inference.assume(new, new.type.with_shape(kind.shape))
    return new


def _name_after(source: Node, edit: Builder, first_new: int) -> None:
    made = edit.pending[first_new:]
    for node in made:
        node.name = node.name or (source.title if node is made[-1] else f"{source.title}/{node.op_type}")
        node.annotations = source.annotations | node.annotations
