"""The inputs and outputs of a model, by the names that its callers know."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gir.errors import GirError
from gir.ir.model import SERVING_KEY, Model, Signature
from gir.ir.node import Value
from gir.ops.sources import Input
from gir.options import Options
from gir.passes.interface.ports import INPUT_ROLE, as_ports, ports_named


class Interface(NamedTuple):
    inputs: dict[str, Value]
    outputs: dict[str, Value]


def with_one_signature(options: Options, model: Model) -> Options:
    """The options, with a signature chosen if the model has several."""
    keys = options.signatures or list(model.signatures)
    if not keys or options.outputs:
        return options
    if len(keys) > 1 and (options.signatures or SERVING_KEY not in keys):
        raise GirError(f"choose one signature with --signature: {', '.join(keys)}")
    return options._replace(signatures=[SERVING_KEY if SERVING_KEY in keys else keys[0]])


def _serving(model: Model) -> Signature | None:
    """Of the signatures that are left, the default one, unless another gives more of the outputs."""
    fetched = {pin.target for pin in model.graph.outputs}
    signatures = (model.signatures[key] for key in sorted(model.signatures, key=SERVING_KEY.__ne__))
    return max(signatures, key=lambda each: len(fetched.intersection(each.output_values.values())), default=None)


def interface_of(model: Model, inputs_named: Sequence[str] = (), outputs_named: Sequence[str] = ()) -> Interface:
    """The inputs and outputs of a model that has been through `extract`, by the names that callers know."""
    graph = model.graph
    if graph.dialect.names_values:
        sides = _serving(model) or Signature({}, {})
        taken, given = ({pin.target: key for key, pin in side.items()} for side in sides)
        outputs = {given.get(pin.value, pin.name): pin.value for pin in graph.outputs}
        inputs = {taken.get(value, value.name): value for value in graph.inputs}
        return Interface(inputs, outputs if outputs_named else outputs | sides.output_values)

    as_tensor = graph.dialect.tensor_name
    keyed: dict[str, Value] = {}
    outputs = {as_tensor(pin.value): pin.value for pin in graph.outputs}
    if (signature := _serving(model)) is not None:
        # A signature is a map, so the graph's own order of inputs is the only one there is.
        places = {value: place for place, value in enumerate(graph.inputs)}
        keyed = dict(sorted(signature.input_values.items(), key=lambda item: places.get(item[1], len(places))))
        offered = signature.output_values
        by_key = {key: offered[key] for key in outputs_named or offered if key in offered}
        if signature.outputs.keys() >= set(outputs_named):
            outputs = by_key
        else:
            keys = {value: key for key, value in by_key.items()}
            outputs = {keys.get(value, name): value for name, value in outputs.items()} | by_key
    # The others were named as they are in a function, or by their node.
    named = filter(None, (graph.find_value(name) for name in inputs_named if name not in keyed))
    cuts = [*named, *(pin.value for node in graph.nodes for pin in node.pins if pin.role == INPUT_ROLE)]
    inputs = {key: value for key, value in keyed.items() if value.used or not cuts}
    inputs |= {as_tensor(value): value for value in cuts if value not in keyed.values()}
    if not outputs:
        raise GirError("the model has no tensor for an output; name some with --outputs")
    feeds_a_cut = {
        value
        for value in graph.inputs
        if value.uses and all(v.fed for reader in value.consumers for v in reader.outputs[:1])
    }
    covered = set(inputs.values()) | feeds_a_cut
    inputs |= {as_tensor(v): v for v in graph.inputs if v not in covered and isinstance(v.op, Input)}
    return Interface(inputs, outputs)


def renamed(interface: Interface, names: Mapping[str, str]) -> Interface:
    if not names:
        return interface
    from gir.passes.interface.adapting import new_names, rekeyed

    keys = {port.name: new for port, new in new_names(names, as_ports(interface.inputs) + as_ports(interface.outputs))}
    return Interface(rekeyed(interface.inputs, keys), rekeyed(interface.outputs, keys))


def types_by_place(ports: Mapping[str, Value], options: Options, option: str) -> dict[int, Any]:
    """The types that an option asks for. A translation keeps the order of ports, but may change their names."""
    places, listed = {name: place for place, name in enumerate(ports)}, as_ports(ports)
    types = getattr(options, option).items()
    return {places[port.name]: dtype for name, dtype in types for port in ports_named(name, listed, option)}
