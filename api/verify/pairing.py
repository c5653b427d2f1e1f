"""Which inputs and outputs of two models stand for each other, within a format or across formats."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Container, Iterable, Mapping, MutableMapping, Sequence
from typing import NamedTuple

from gir.dtypes import DType
from gir.errors import GirError
from gir.ir.model import SERVING_KEY, Model, Signature
from gir.ir.node import Value
from gir.ir.tensor import Tensor
from gir.ir.traversal import needed_for
from gir.ir.types import Type
from gir.ops.sources import Input
from gir.options import Options
from gir.passes.interface.ports import Port, as_ports, input_ports, matching, output_ports, ports_named


class InterfaceChanged(GirError):
    """The second model lacks an input or an output of the first."""


class Pair(NamedTuple):
    name: str
    first: Value
    second: Value | None  # None for an input that the second model does without.


class Invocation(NamedTuple):
    """One way to call both models."""

    signature: str
    inputs: list[Pair]
    outputs: list[Pair]
    left_out: list[str]  # Sinks of the first model that the second lacks, where neither declares its outputs.
    renamed: dict[str, str]  # Outputs that were paired up by type and order, with their names in the second model.
    repeats: dict[Value, str]  # Inputs of the second model that get another's array, as the first has one for both.
    constants: Sequence[Mapping[Value, Tensor]] = ({}, {})  # What each model is fed in every run.
    input_types: Mapping[Value, DType] = {}  # By the first model's ports: the types that the second's are to have.
    output_types: Mapping[Value, DType] = {}


class _Side:
    """A model, with the names that its caller knows."""

    def __init__(self, model: Model, signature: str, declared: dict[str, Value]) -> None:
        """`declared` are all its inputs by name, which many signatures share."""
        self.graph, self.declared = (graph := model.graph), declared
        keys = model.signatures.get(signature) or model.signatures.get(SERVING_KEY) or Signature({}, {})
        self.inputs: MutableMapping[str, Value] = ChainMap(keys.input_values, declared)
        self._names = {value: name for name, value in keys.input_values.items()}
        self.outputs = keys.output_values or {pin.name: pin.value for pin in graph.outputs}
        self.declares_outputs = bool(keys.outputs) or model.dialect.names_values
        if not self.declares_outputs:
            self.outputs = {value.name: value for value in graph.dialect.answers_among(graph, self.outputs.values())}

    def know_by_old_names(
        self, inputs: Mapping[str, Value], outputs: Mapping[str, Value], rename: Mapping[str, str]
    ) -> None:
        """Have the ports that were renamed go by the names that they have in the first model."""
        self.inputs = dict(self.inputs)
        for own, ports in ((self.inputs, as_ports(inputs)), (self.outputs, as_ports(outputs))):
            moved = {}
            for name, new in rename.items():
                names = [port.name for port in matching(name, ports)]
                key = key_for([new, self.graph.dialect.legal_name(new)], own)
                if names and (value := self.graph.find_value(new) if key is None else own[key]):
                    moved[names[-1]] = key, value
            for key, _ in moved.values():
                own.pop(key or "", None)
            own.update({name: value for name, (_, value) in moved.items()})
        self._names = {value: name for name, value in self.inputs.items()}

    def name_of(self, value: Value) -> str:
        return self._names.get(value, value.name)

    def find(self, name: str, like: Value | None, ports: Mapping[str, Value]) -> Value | None:
        """What is called `name`, or else is called as `like` is in the other model."""
        inner = map(self.graph.find_value, [name, like.name] if like else [name])
        return self.find_port(name, like, ports) or next(filter(None, inner), None)

    def find_port(self, name: str, like: Value | None, ports: Mapping[str, Value]) -> Value | None:
        names = [name, like.name] if like else [name]
        if (key := key_for(names, ports)) is not None:
            return ports[key]
        if like and (dialect := like.node.graph.dialect) is not self.graph.dialect:
            # One format allows fewer characters in a name than the other.
            for key, value in ports.items():
                if key == self.graph.dialect.legal_name(name) or name == dialect.legal_name(key):
                    return value
        inner = filter(None, map(self.graph.find_value, names))
        return next((value for value in inner if value in ports.values()), None)

    def require(self, name: str, ports: Mapping[str, Value]) -> Value:
        return self.find(name, None, ports) or self.graph.value(name)

    def inputs_needed(self, fetches: Iterable[Value], fed: Collection[Value | None]) -> list[Value]:
        graph, seen = self.graph, needed_for(fetches, set(filter(None, fed)))
        # ONNX Runtime wants every input, even one that nothing reads.
        if seen and graph.dialect.runs_unused_nodes and {None, *graph.inputs}.issuperset(fed):
            return [value for value in graph.inputs if value not in fed]
        values = (value for node in graph.sorted_part(seen) for value in node.outputs)
        return [value for value in values if value not in fed and self.declared.get(value.name) is value]


def key_for(names: Iterable[str], keys: Container[str]) -> str | None:
    """The first key that spells one of the names, where `x` and `x:0` are alike."""
    spellings = (spelling for name in names for spelling in (name, f"{name}:0", name.removesuffix(":0")))
    return next((spelling for spelling in spellings if spelling in keys), None)


def calls(
    first: Model, second: Model, options: Options, may_rename: bool, constants: Mapping[Value, Tensor] = {}
) -> list[Invocation]:
    """A call for each signature that is to be compared, or the one call of models that have none."""
    outputs, signatures = options.outputs, options.signatures
    for key in signatures:
        if key not in first.signatures and key not in second.signatures:
            raise GirError(f"neither model has the signature {key!r}")
    keys = list(signatures) or [key for key, entry in first.signatures.items() if entry.output_values]
    if second.signatures and not outputs and (lost := [key for key in keys if key not in second.signatures]):
        raise InterfaceChanged(f"the second model has no signature {lost[0]!r}; choose others with --signature")
    if not signatures and (outputs or not second.signatures) and SERVING_KEY in keys:
        keys = [SERVING_KEY]
    keys = keys[:1] if outputs else keys
    ours, theirs = ({value.name: value for value in model.graph.inputs} for model in (first, second))
    found = [
        _call(_Side(first, key, ours), _Side(second, key, theirs), key, options, may_rename, constants)
        for key in keys or [""]
    ]
    if not (options.rename or options.input_types or options.output_types):
        return found
    inputs = input_ports(first) + [Port(pair.name, pair.first) for call in found for pair in call.inputs]
    results = output_ports(first) + [Port(pair.name, pair.first) for call in found for pair in call.outputs]
    for name in options.rename:
        ports_named(name, inputs + results, "rename")
    taken = {p.value: t for name, t in options.input_types.items() for p in ports_named(name, inputs, "input_types")}
    given = {p.value: t for name, t in options.output_types.items() for p in ports_named(name, results, "output_types")}
    return [call._replace(input_types=taken, output_types=given) for call in found]


def check_ports(second: Model, found: Sequence[Invocation], options: Options) -> None:
    """The second model has the names and the types that were asked for."""
    keys = {key for signature in second.signatures.values() for side in signature for key in side}
    for new in options.rename.values():
        if new not in keys and not any(map(second.graph.find_value, (new, second.dialect.legal_name(new)))):
            raise InterfaceChanged(f"the second model has no input or output {new!r}")
    for call in found:
        for pairs, types in ((call.inputs, call.input_types), (call.outputs, call.output_types)):
            for name, first, value in pairs:
                if value and first in types and value.type.contradicts(Type(types[first])):
                    raise InterfaceChanged(f"{name!r} is {value.dtype} in the second model, not {types[first]}")


def _call(
    first: _Side, second: _Side, signature: str, options: Options, may_rename: bool, constants: Mapping[Value, Tensor]
) -> Invocation:
    inputs, outputs = options.inputs, options.outputs
    twins = {second.find(first.name_of(value), value, second.inputs): tensor for value, tensor in constants.items()}
    still_fed = {twin: tensor for twin, tensor in twins.items() if twin and twin.tensor is None and twin.used}
    wanted = {name: first.require(name, first.outputs) for name in outputs} or first.outputs
    cuts = {name: first.require(name, first.inputs) for name in inputs}
    if options.rename:
        second.know_by_old_names({**first.inputs, **cuts}, wanted, options.rename)
    # Unless the user names a tensor, it is of no use inside a model that says what can be fetched.
    find = second.find_port if second.declares_outputs and first.declares_outputs and not outputs else second.find
    if not (outputs or first.declares_outputs):
        wanted = _common_results(first, second) | wanted
    fetched = {name: find(name, value, second.outputs) for name, value in wanted.items()}
    renamed = _renamed(first, second, wanted, fetched) if may_rename else {}
    fetched |= {name: second.outputs[new] for name, new in renamed.items()}
    left_out = [name for name, value in fetched.items() if value is None]
    if left_out and (outputs or first.declares_outputs):
        raise InterfaceChanged(f"the second model has no output {left_out[0]!r}; choose others with --outputs")
    wanted = {name: value for name, value in wanted.items() if fetched[name]}
    if not wanted:
        raise GirError("the models have no outputs in common; name the tensors to compare with --outputs")

    fed = {value: Pair(name, value, second.find(name, value, second.inputs)) for name, value in cuts.items()}
    repeats = {}
    given = {*(pair.second for pair in fed.values()), *still_fed}
    for value in second.inputs_needed(filter(None, fetched.values()), given):
        name = second.name_of(value)
        if (twin := first.find(name, value, first.inputs)) in fed and fed[twin].second:
            repeats[value] = fed[twin].name
        elif twin is not None:
            fed[twin] = Pair(first.name_of(twin), twin, value)
        elif not value.node.operands:
            raise InterfaceChanged(f"the second model needs the input {name!r}, which the first lacks")
    for value in first.inputs_needed(wanted.values(), {*fed, *constants}):
        twin = second.find(first.name_of(value), value, second.inputs)
        fed[value] = Pair(first.name_of(value), value, twin if twin and isinstance(twin.op, Input) else None)
    results = [Pair(name, value, fetched[name]) for name, value in wanted.items()]
    pairs = sorted(fed.values(), key=lambda pair: pair.name)
    return Invocation(signature, pairs, results, left_out, renamed, repeats, (constants, still_fed))


def _common_results(first: _Side, second: _Side) -> dict[str, Value]:
    """A GraphDef does not say what its outputs are, so the second model's count too."""
    found = (first.find(name, value, first.outputs) for name, value in second.outputs.items())
    return {value.name: value for value in found if value}


def _renamed(
    first: _Side, second: _Side, wanted: Mapping[str, Value], fetched: Mapping[str, Value | None]
) -> dict[str, str]:
    """If as many outputs have gone as have come, each is taken for the first new one that may have its type."""
    lost = [name for name, value in fetched.items() if value is None]
    if not lost:
        return {}
    known = {second.find_port(name, value, second.outputs) for name, value in {**first.outputs, **wanted}.items()}
    new = {name: value for name, value in second.outputs.items() if value not in known}
    if len(new) != len(lost):
        return {}
    renamed = {}
    for name in lost:
        if (fit := next((key for key in new if not new[key].type.contradicts(wanted[name].type)), None)) is not None:
            renamed[name] = fit
            del new[fit]
    return renamed
