"""The one way to rewrite a graph: build aside, check, commit."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, islice, starmap
from operator import attrgetter
from types import TracebackType
from typing import Any, Self

from gir.errors import Decline, RewriteError, require
from gir.ir import checker, inference
from gir.ir.annotations import NO_ANNOTATIONS
from gir.ir.graph import Graph
from gir.ir.node import Node, Origin, Value
from gir.ir.traversal import upstream
from gir.ir.types import Type
from gir.ops.sources import Constant, Identity, Input
from gir.options import Options
from gir.rewrite import control_edges, naming
from gir.rewrite.changes import Changes
from gir.rewrite.wiring import check_wiring

_DEFAULT_OPTIONS = Options()
_USES = attrgetter("uses")
_MAX_CHECKED = 64
MAX_SCOPE = 200  # Names are made from names, and must not grow without bound.


class Edit(Changes):
    """New nodes, and the values that they replace. Nothing changes until `commit`, or the end of a `with` block.

    Committing checks types and edges, moves readers, pins and control edges, keeps the names that callers know, records
    where new nodes came from, and removes what is no longer used. If it cannot keep the meaning, it declines, and the
    graph is as it was.
    """

    matched: Sequence[Node] = ()  # The nodes that the new ones are made from.
    may_rename = True  # Whether an existing node may take an output's name, in place of an Identity.
    changes_types = False  # Skips the type check; call `Model.forget_types` afterwards.
    drops_order = False  # For a cut: the new values wait for nothing.
    removes_dead = True
    committed = False  # From the moment at which the graph begins to change.

    def __init__(
        self,
        graph: Graph,
        root: Node | None = None,
        rule: str = "edit",
        options: Options = _DEFAULT_OPTIONS,
        lowering: bool = False,
    ) -> None:
        super().__init__(graph, root, rule, options, lowering)
        self.added: dict[Node, None] = {}
        self.relieved: list[Node] = []  # After the commit: old nodes that lost a reader.
        self.replacements: dict[Value, Value] = {}
        self._wanted: dict[Value | Node, str] = {}
        self._exports: list[tuple[Value, str]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self.commit()
        else:
            self.discard()

    def replace(self, old: Value, new: Any) -> None:
        """Have everything that uses `old` use `new`, which may itself be computed from `old`."""
        if new is not old:
            self.replacements[old] = self.adopt(new if isinstance(new, Value) else self.constant(new, old.dtype))

    def replace_results(self, node: Node, results: Value | Sequence[Any]) -> None:
        """Replace a node's first results, but for those where None is given."""
        for position, new in enumerate([results] if isinstance(results, Value) else results):
            if new is not None and position < len(node.outputs):
                self.replace(node.outputs[position], new)

    def keep(self, target: Value | Node, name: str = "", exact: bool = True) -> None:
        """Add a new node even if nothing uses it. A name that is taken is an error or, unless `exact`, is numbered."""
        kept = self.adopt(target) if isinstance(target, Value) else target
        self._wanted[kept] = name
        if exact:
            self._claim(kept, name)

    def within(self, node: Node) -> Edit:
        """An edit at a node of another graph, such as a body of the root, to be committed as a part of this one."""
        inner = Edit(node.graph, node, self.rule, self.options)
        inner.is_proven = self.is_proven
        self.steps.append(inner.commit)
        return inner

    def add_input(self, name: str, kind: Type) -> Value:
        value = self.input(kind)
        self.keep(value, name)
        return value

    def add_output(self, value: Value, name: str) -> None:
        """Make the value an output of the graph, known by this name."""
        value = self.adopt(value)
        taken = value in self._wanted or value.node.alive or value.node.graph is not self.graph
        has_name = value.node.graph is self.graph and name == self._wanted.get(value, value.node.alive and value.name)
        if not has_name or any(pin.role == "output" for pin in value.pins) or (value, name) in self._exports:
            if taken or (value.index and not self.dialect.names_values):
                value = self.native("Identity", value)
            self.keep(value, name)
        self._exports.append((value, name))

    def discard(self) -> None:
        for node in self.pending:
            for subgraph in () if node.alive else node.subgraphs:
                subgraph.release()
        self.pending = []

    def commit(self) -> None:
        try:
            if self.graph.sealed:
                raise Decline("its function is differentiated when the model runs")
            moves = list(starmap(self._plan, self.replacements.items()))
            needed = self._needed(self._targets(moves)) if self.pending else []
            if checker.strict or not self.is_proven:
                check_wiring(self, {move.old: move.new for move in moves}, needed)
                for old, new in self.redirections:
                    self._check_types(old, new)
            if needed or self.previews:
                self._check(needed)
            if self.claims:
                naming.check_claims(self, self.replacements)
        except BaseException:
            self.discard()
            raise
        self.committed = True
        by_node: dict[Node, list[_Move]] = {}
        for move in moves:
            move.uses = list(move.old.uses)
            by_node.setdefault(move.old.node, []).append(move)
        if self.pending:
            self._add_nodes(needed)
        for move in moves:
            self._apply(move)
        for node, its_moves in by_node.items():
            self._retire(node, its_moves)
        for value, name in self._exports:
            self.graph.add_output(value, name)
        for step in self.steps:
            step()
        if self.claims:
            naming.honour(self.claims)
        self.steps, self._exports, self.claims = [], [], {}
        if self.loose and self.removes_dead:
            self.relieved += self.graph.remove_unused(self.loose)
        if checker.strict:
            checker.assert_sound(self.rule, [*self.added, *self.affected[:_MAX_CHECKED], *self.relieved])

    # Planning, which may decline

    def _check(self, nodes: Sequence[Node]) -> None:
        """What replaces something that runs must run too."""
        is_copy = self.changes_types or (self.lowering and not self.root)  # Of something that may not run either.
        for node in () if is_copy else nodes:
            if node.inputs and node.raw is None and not node.subgraphs and (reason := checker.misfit(node)):
                old = upstream([self.root] if self.root else (value.node for value in self.replacements))
                require(not any(map(checker.misfit, islice(old, _MAX_CHECKED))), "it cannot run")
                raise RewriteError(f"{self.rule} builds a {node.op_type} that cannot run, since {reason}")
        for node, twin in () if is_copy else self.previews.items():
            if not node.op.bodies and (reason := checker.fault(twin)) and not checker.fault(node):
                raise RewriteError(f"{self.rule} changes {node.title!r} so that it cannot run, since {reason}")

    def _check_types(self, old: Value, new: Value) -> None:
        if not self.changes_types and old.type.contradicts(new.type):
            raise RewriteError(f"{self.rule} replaces {old.name!r}, a {old.type}, with a {new.type}")

    def _plan(self, old: Value, new: Value) -> _Move:
        node = old.node
        if old.fed and not self.changes_types:
            raise Decline("the caller feeds it")
        self._check_types(old, new)
        fixed = bool(node.pins) and any(pin.fixed and pin.target in (old, node) for pin in node.pins)
        if fixed:
            self._check_name_can_move(old)
            if not self._can_take_name(new, old):
                new = self._hold(old, new)
        move = _Move(old, new, fixed)
        if (node.gated or node.followers) and not self.drops_order:
            self._plan_ordering(move)
        return move

    def _check_name_can_move(self, old: Value) -> None:
        if self.dialect.names_values:
            return
        # Here a value is known by its node's name and its port, so all the known ports must go to one new node.
        known = [pin.target for pin in old.node.pins if pin.fixed and isinstance(pin.target, Value)]
        if any(value.index for value in known):
            heirs = [self.replacements.get(value) for value in known]
            same_ports = all(heir and heir.index == value.index for heir, value in zip(heirs, known, strict=True))
            one_node = {heir.node for heir in heirs if heir}
            require(same_ports and len(one_node) == 1 and not one_node.pop().alive, "callers know it by its port")

    def _can_take_name(self, new: Value, old: Value) -> bool:
        node, by_value = new.node, self.dialect.names_values
        if node.graph is not old.node.graph or not (by_value or new.index == old.index):
            return False
        if self.dialect.kernels.needs_shield(node):
            return False
        for other, heir in self.replacements.items():
            if other is old:
                break
            if heir is new and any(pin.fixed for pin in other.pins):
                return False
        if not node.alive:
            return new not in self._wanted
        if any(pin.fixed and (pin.target is new or not by_value) for pin in node.pins):
            return False
        if new.fed or isinstance(node.op, Input) or not self.may_rename:
            return False
        return by_value or (node.pure and not old.node.controls)

    def _hold(self, old: Value, new: Value) -> Value:
        """An Identity of `new`, to bear a name that `new` cannot."""
        no_gain = isinstance(old.op, Constant) or (isinstance(old.op, Identity) and old.node.inputs[0] is new)
        require(not no_gain, "it bears an output's name")
        return self.native("Identity", new)

    def _plan_ordering(self, move: _Move) -> None:
        root, new = move.old.node, move.new
        fresh = self._needed([new])
        read = [value for node in fresh for value in node.inputs if value and value.node.alive] if fresh else [new]
        if root.followers:
            require(not new.op.branches, "a control edge from it would lose its side of the branch")
        if not root.gated or move.old in read:
            return
        controls = control_edges.inherited_controls(root, read)
        if not fresh:
            if controls:
                require(not root.pinned, "it is what runs its control inputs")
                control_edges.check_forwardable(controls, move.old.consumers)
            move.controls = controls
            return
        for node in fresh:
            if node.inputs:
                first = not any(value and value.node.inputs and not value.node.alive for value in node.inputs)
                waits = controls if first else []
            elif node is new.node:
                waits = controls
            else:
                waits = (controls or [control_edges.frame_anchor(root, read)]) if root.frame_depth else []
            if waits:
                node.controls, node.inferred = tuple(control_edges.wait_for(node, waits)), False

    def _targets(self, moves: list[_Move]) -> list[Value | Node]:
        """All that the graph is to read, wait for or keep."""
        rewired = filter(None, chain(*self.new_inputs.values(), *self.new_controls.values()))
        return [move.new for move in moves] + [*self._wanted, *rewired]

    def _needed(self, targets: Sequence[Value | Node]) -> list[Node]:
        """The pending nodes that the targets depend on."""
        if not self.pending:
            return []
        needed = {target.node if isinstance(target, Value) else target for target in targets}
        found = []
        for node in reversed(self.pending):
            if node in needed:
                found.append(node)
                needed.update(node.predecessors())
        return found[::-1]

    # Applying, which may not

    def _add_nodes(self, nodes: list[Node]) -> None:
        graph, by_value = self.graph, self.dialect.names_values
        root = self.root or next((old.node for old in self.replacements), None)
        scope = f"{root.title}/" if root else ""
        sources = dict.fromkeys([root, *self.matched] if root else self.matched)
        origin = Origin(self.rule, tuple([node.title for node in sources]))
        annotated = [node for node in sources if node.edge_annotations]
        asked = set(self._wanted.values())
        reserved = asked | set(map(self.dialect.legal_name, asked))

        def free_name(wanted: str | None, otherwise: str) -> str:
            name = self.dialect.legal_name(wanted or otherwise)
            while name != wanted and name in (asked if wanted else reserved):  # Another node has a better claim.
                name += "_"
            return graph.fresh_name(name, () if wanted else reserved)

        for node in nodes:
            wanted = self._wanted.get(node) or (None if by_value or not node.outputs else self._wanted.get(node.output))
            node.name = free_name(wanted, node.name or scope[-MAX_SCOPE:] + node.op_type)
            node.origin = node.origin or origin
            if root is not None and root.annotations is not NO_ANNOTATIONS:
                node.annotations = root.annotations | node.annotations
            for old in annotated:
                for source in node.sources():
                    node.inherit_edge(source, old, source)
            if root is not None and node.inputs and node.raw is None and node.described_by is None:
                forerunner = self.forerunner(node) or root
                node.described_by = forerunner.raw or forerunner.described_by
            for value in node.outputs if by_value else ():
                default = f"{node.name}:{value.index}" if value.index else node.name
                value.label = free_name(self._wanted.get(value), value.label or default)
            graph.add(node)
            if node.op_type in self.dialect.input_op_types:
                graph.inputs.append(node.output)
        self.added = dict.fromkeys(nodes)
        self.discard()

    def _apply(self, move: _Move) -> None:
        old, new, graph = move.old, move.new, self.graph
        if new.node in self.added and not self.changes_types:
            new._type = inference.refine(old.type, new.type, 0)
        graph.redirect(old, new, move.uses)
        for reader, _ in move.uses:
            self.affected.append(reader)
            if move.controls or reader.controls:
                reader.graph.set_controls(reader, control_edges.wait_for(reader, move.controls))
        for pin in old.pins if old.node.pins else ():
            graph.move_pin(pin, new)
            self.affected.append(new.node)
            if pin.graph.owner is not None:
                inference.invalidate([pin.graph.owner])

    def _retire(self, node: Node, moves: list[_Move]) -> None:
        """Hand a replaced node's followers, pins and names to its heirs, and remove it if nothing else needs it."""
        graph = node.graph
        finished = not any(map(_USES, node.outputs))
        if finished and (node.followers or node.pins):
            self._hand_over(node, moves)
        name = node.name
        if self.new_inputs or self.new_controls:
            self.loose.append(node)  # A step may yet change it, or read it or its sources.
        elif self.removes_dead and node.alive and finished and not node.used:
            sources = node.sources()
            graph.remove(node)
            self.relieved += graph.remove_unused(sources)
        for move in moves:
            heir, label = move.new, move.label
            if not move.fixed and (node.alive or heir.node not in self.added or heir.node.pinned):
                continue
            if label is not None:
                if node.alive:
                    graph.rename(move.old, graph.fresh_name(label))
                graph.rename(heir, label)
                if name and not node.alive and heir.node in self.added and graph.find_node(name) in (None, heir.node):
                    graph.rename(heir.node, name)
            elif heir.index == move.old.index and (move.fixed or not graph.has_name(name)):
                if node.alive and node.name == name:
                    graph.rename(node, graph.fresh_name(name))
                graph.rename(heir.node, name)

    def _hand_over(self, node: Node, moves: list[_Move]) -> None:
        heirs = [move.new.node for move in moves] + [control for move in moves for control in move.controls]
        for follower in list(node.followers or ()):
            node.graph.replace_control(follower, node, control_edges.not_implied(follower, heirs))
            self.affected.append(follower)
        for pin in node.pins:
            if pin.target is node and (pin.keeps or heirs[0] in self.added or pin.role == "colocation"):
                node.graph.move_pin(pin, heirs[0])


class _Move:
    __slots__ = ("old", "new", "fixed", "label", "controls", "uses")

    def __init__(self, old: Value, new: Value, fixed: bool) -> None:
        self.old, self.new, self.fixed, self.label = old, new, fixed, old.label
        self.controls: Sequence[Node] = ()  # For the readers to wait for, when no new node can.
        self.uses: Sequence[tuple[Node, int]] = ()
