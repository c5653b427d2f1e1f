"""How a format calls functions and holds graphs in nodes: the little that inlining and loop rules need of a dialect."""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from gir.ir.graph import Graph
    from gir.ir.model import Model
    from gir.ir.node import Node, Value
    from gir.ops.base import Op
    from gir.rewrite.builder import Builder


class Callee(NamedTuple):
    body: Graph
    attrs: Mapping[str, Any] = {}  # What the caller gives for the `Parameter`s in the body.


class Nesting(ABC):
    @abstractmethod
    def callee(self, node: Node) -> Callee | None:
        """The function that a node calls, if it is a plain call."""

    @abstractmethod
    def call(self, b: Builder, body: Graph, arguments: Sequence[Value]) -> Node:
        """Add a new, pure function to the model under the body's name, and make a node that calls it."""

    @abstractmethod
    def functions_named_by(self, node: Node) -> list[str]:
        """Every function that a node calls or holds, once for each mention."""

    @abstractmethod
    def parameter_defaults(self, body: Graph) -> Mapping[str, Any]: ...

    @abstractmethod
    def wanted_by_envelope(self, model: Model, nodes: Sequence[Node], kept: Mapping[str, object]) -> list[str]:
        """Functions that the file names outside any node, given the nodes and the functions that stay."""

    def forget_functions(self, model: Model) -> None:  # noqa: B027
        """Drop what the file says of functions that are gone."""

    def copy_changes(self, node: Node, scope: str) -> Mapping[str, Any]:
        """The attributes that must change when a node is copied out of its function; None removes one."""
        return {}

    def completion(self, call: Node, results: Sequence[Value | None]) -> Node | None:
        """In a format with control edges: a node that passes all of a call's results on at once."""
        return None

    @abstractmethod
    def restate(self, node: Node, op: Op, kept_results: Sequence[int]) -> Mapping[str, Any]:
        """The attributes that must change, now that a branch or loop which was `op` has other operands or results."""

    def needs_its_function(self, node: Node) -> str | None:
        """Why a node cannot leave the function that it is in, if it cannot."""
        return None

    def stays_a_call(self, node: Node) -> bool:
        """Whether a call tells the format's runtime something that a copy of the function's body would not."""
        return False

    def may_specialize(self, node: Node) -> bool:
        """Whether a function that only this node names may change with it, in its arguments and results too."""
        return self.callee(node) is None

    def differentiated_by(self, node: Node) -> list[str]:
        """The functions whose gradients a node works out when it runs."""
        return []


BY_DIALECT: dict[str, Nesting] = {}


def nesting_of(model: Model) -> Nesting:
    if (name := model.dialect.name) not in BY_DIALECT:
        importlib.import_module(f".{name}.format.functions", __package__)
    return BY_DIALECT[name]
