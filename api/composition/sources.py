"""The two models as the user gave them, and what the user's names mean in each."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gir.api.conversion.interface import with_one_signature
from gir.api.loading import use_checkpoint
from gir.api.verify.pairing import key_for
from gir.errors import GirError, did_you_mean
from gir.io.formats import Format
from gir.ir.model import Model
from gir.ir.node import Value
from gir.ir.traversal import needed_for
from gir.ops.sources import has_default
from gir.options import Options
from gir.text import listed

SIDES = ("first", "second")


class Port(NamedTuple):
    """A tensor of one of the models, with the name that its callers know."""

    source: Source
    name: str
    value: Value

    def __str__(self) -> str:
        return f"{self.name!r} of {self.source.title}"


class Connection(NamedTuple):
    output: Port
    input: Port


class Source:
    """One of the models, which is only read, and what is wanted of it."""

    def __init__(self, model: Model, side: str, target: Format, signature: str | None, checkpoint: str | None) -> None:
        self.side, self.title = side, title_of(model, side)
        self.notes: list[str] = []
        self._is_converted = target.dialect != model.dialect.name
        with self.blamed():
            model.check()
            if checkpoint:
                use_checkpoint(model := model.copy(), checkpoint)
            self.model = model
            self.inputs, self.outputs = self._interface(signature)
        self.cuts: dict[Value, Port] = {}  # What the user names as inputs, or connects.
        self.wanted: dict[Value, Port] = {}  # What the result gives, or the other model takes.
        self.shapes: dict[Value, Sequence[int | str]] = {}

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Have a refusal say which model it is about."""
        try:
            yield
        except GirError as error:
            raise GirError(f"{self.title}: {error}") from error

    def _interface(self, key: str | None) -> tuple[dict[str, Value], dict[str, Value]]:
        model, graph = self.model, self.model.graph
        if key is not None and key not in model.signatures:
            raise GirError(f"it has no signature {key!r}; it has {listed([*model.signatures]) or 'none'}")
        self.signature: str | None = None
        self.guesses_outputs = False
        if model.signatures:
            (key,) = with_one_signature(Options(signatures=[key] if key else []), model).signatures
            self.signature = key
            if others := [other for other in model.signatures if other != key]:
                self.notes.append(f"the signature {key!r} is used, and not {listed(others)}; --signature chooses")
            return model.signatures[key].input_values, model.signatures[key].output_values
        outputs = [pin.value for pin in graph.outputs]
        if not outputs:
            outputs = model.dialect.likely_outputs(graph)
            self.guesses_outputs = not {value.node for value in outputs}.issuperset(graph.sinks())
        inputs = [value for value in graph.inputs if model.dialect.names_values or model.dialect.holds_numbers(value)]
        return {self._spelled(value): value for value in inputs}, {self._spelled(value): value for value in outputs}

    def _spelled(self, value: Value) -> str:
        """As conversion would name it."""
        return self.model.dialect.tensor_name(value) if self._is_converted else value.name

    def ports(self, side: Mapping[str, Value]) -> list[Port]:
        return [Port(self, name, value) for name, value in side.items()]

    def find(self, name: str, *sides: Mapping[str, Value]) -> Port | None:
        """What has this key among these inputs or outputs, or else is the tensor of this name."""
        for side in sides:
            if (key := key_for([name], side)) is not None:
                return Port(self, key, side[key])
        if (value := self.model.graph.find_value(name)) is None:
            return None
        keys = (key for side in sides for key in side if side[key] is value)
        return Port(self, next(keys, self._spelled(value)), value)

    def require(self, name: str, what: str, *sides: Mapping[str, Value]) -> Port:
        if (port := self.find(name, *sides)) is None:
            hint = did_you_mean(name, sides[0]) or f"; its {what}s are {listed([*sides[0]]) or 'none'}"
            raise GirError(f"{self.title} has no {what} or tensor named {name!r}{hint}")
        return port

    def fed(self, keeps_defaults: bool) -> list[Port]:
        """What it must be given to compute what is `wanted`: its own inputs in their order, then the new ones."""
        needed = needed_for(self.wanted, self.cuts)
        # A declared input stays even if nothing reads it, unless less than the whole model is wanted.
        is_declared = self.signature is not None or self.model.dialect.names_values
        is_whole = is_declared and self.wanted.keys() >= set(self.outputs.values())
        unread = (value for value in self.inputs.values() if is_whole and not value.uses)
        needed.update(value.node for value in unread)
        own = [
            port
            for port in self.ports(self.inputs)
            if port.value in self.cuts or (port.value.node in needed and (keeps_defaults or not is_optional(port)))
        ]
        return list(dict.fromkeys([*own, *self.cuts.values()]))


def is_optional(port: Port) -> bool:
    return has_default(port.value)


def title_of(model: Model, side: str) -> str:
    if model.path is None:
        return f"the {side} model"
    return f"the {side} model ({model.path.parent if model.path.stem == 'saved_model' else model.path})"


def qualified(text: str) -> tuple[str | None, str]:
    """`second:x` is the second model's `x`, but `second:0` is a node's first result."""
    side, colon, name = text.partition(":")
    return (side, name) if colon and side in SIDES and not name.isdecimal() else (None, text)


def by_side(texts: Sequence[str], flag: str, suits: Sequence[bool]) -> list[str | None]:
    """One of an option's values for each model. One that does not say whose it is goes to those that it `suits`."""
    chosen: dict[str, str] = {}
    for side, value in map(qualified, texts):
        for owner in [side] if side else [each for each, fits in zip(SIDES, suits, strict=True) if fits] or SIDES[:1]:
            if chosen.setdefault(owner, value) != value:
                raise GirError(f"{flag} takes one value for each model; write first:{chosen[owner]} second:{value}")
    return [chosen.get(side) for side in SIDES]


def locate(text: str, flag: str, free: Mapping[Source, Mapping[str, Value]], of_inputs: bool) -> Port:
    """A tensor of either model. One of the `free` inputs or outputs comes before any other of that name."""
    side, name = qualified(text)
    sources = [source for source in free if side in (None, source.side)]
    found = [port for s in sources if (port := s.find(name, s.inputs if of_inputs else s.outputs))]
    found = [port for port in found if port.name in free[port.source]] or found
    if not found:
        hint = did_you_mean(name, (key for source in sources for key in free[source]))
        where = f"{sources[0].title} has no" if side else "neither model has a"
        raise GirError(f"{flag}: {where} tensor named {name!r}{hint}")
    if found[1:]:
        raise GirError(f"{flag}: both models have a tensor named {name!r}; write first:{name} or second:{name}")
    return found[0]
