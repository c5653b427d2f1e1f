"""Translating a prepared model, in the opset that was asked for or else in the lowest that will do."""

from __future__ import annotations

from collections.abc import Iterable

from gir.api.conversion.interface import Interface, interface_of
from gir.dialects.base import Dialect
from gir.errors import Decline, GirError
from gir.ir.model import DEFAULT_OPSET, NEWEST_OPSET, Model
from gir.ir.node import Node
from gir.ops.base import Opaque
from gir.passes.manager.pipeline import Pipeline, Report
from gir.passes.translate.refusals import Unsupported
from gir.passes.translate.translator import Translator
from gir.text import listed


def translate(model: Model, interface: Interface, dialect: Dialect, opset: int | None, report: Report) -> Model:
    first = opset or DEFAULT_OPSET
    report.trace.begin("translate", model)
    outcome = _attempt(model, interface, dialect, first)
    if isinstance(outcome, Model):
        return outcome

    from gir.api.conversion.advice import cuts_around
    from gir.api.conversion.schema_bodies import MAX_EXPANSIONS, call_schema_bodies

    for _ in range(MAX_EXPANSIONS):
        if not call_schema_bodies(model, outcome.nodes):
            break
        Pipeline("inline remove_passthrough constant_folding").use_up(model, trace=report.trace)
        sides = zip(interface, interface_of(model), strict=True)  # The names stay, and the values are new.
        interface = Interface(*(dict(zip(names, now.values(), strict=True)) for names, now in sides))
        report.trace.begin("translate", model)
        if isinstance(outcome := _attempt(model, interface, dialect, first), Model):
            return outcome

    refusal = fewest = outcome
    for later in range(first + 1, NEWEST_OPSET + 1) if dialect.has_opsets else ():
        if all(isinstance(node.op, Opaque) for node in fewest.nodes):
            break
        outcome = _attempt(model, interface, dialect, later)
        if isinstance(outcome, Unsupported):
            fewest = min(fewest, outcome, key=lambda each: len(each.nodes))
        elif opset:
            raise Unsupported(refusal.nodes, [f"--opset {later} can express them."])
        else:
            report.notes.append(f"the result has opset {later}, the lowest that can express {_kinds(refusal.nodes)}")
            return outcome

    causes = (refusal if opset else fewest).nodes
    raise Unsupported(causes, cuts_around(model.graph, interface, causes))


def _attempt(model: Model, interface: Interface, dialect: Dialect, opset: int) -> Model | Unsupported:
    result = Model(dialect, opset)
    try:
        Translator(result).translate(model.graph, *interface)
    except Unsupported as refusal:
        return refusal
    except Decline as reason:
        raise GirError(f"an output cannot be converted: {reason}") from None
    return result


def _kinds(nodes: Iterable[Node]) -> str:
    return "this model's " + listed(list(dict.fromkeys(node.op_type for node in nodes)), quote=False)
