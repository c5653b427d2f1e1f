"""Giving a model's inputs and outputs other sizes, names and element types, before any pass runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from gir.dtypes import DType
from gir.errors import Decline, GirError, require
from gir.io import formats
from gir.ir import inference
from gir.ir.node import Pin, Value
from gir.ir.traversal import needed_for
from gir.ir.types import Kind, Type
from gir.ops.elementwise import Cast
from gir.ops.sources import Input
from gir.passes.interface import labels
from gir.passes.interface.boundary import behind_port, cut_at_inputs, signatures_give_the_names
from gir.passes.interface.cuts import types_at
from gir.passes.interface.ports import Port, input_ports, output_ports, ports_named
from gir.passes.manager.context import Context
from gir.rewrite.edit import Edit

T = TypeVar("T")
Convert = Callable[[Edit, Value], Value]  # In place of a cast.


def adapt_interface(context: Context) -> None:
    """Act on `sizes`, `rename`, `input_types` and `output_types`, all of which use the names that the model has now."""
    if context.options.sizes:
        _sizes_as_shapes(context)
    model, graph, options = context.model, context.model.graph, context.options
    if not (options.rename or options.input_types or options.output_types):
        return
    cut_at_inputs(context)
    inputs, outputs = input_ports(model), output_ports(model)
    retyped = [
        (change, name, graph.pin(value, "port", keeps=False), dtype)
        for change, option, ports in ((cast_input, "input_types", inputs), (cast_output, "output_types", outputs))
        for name, dtype in getattr(options, option).items()
        for value in dict.fromkeys(port.value for port in ports_named(name, ports, option))
    ]
    if options.rename:
        _rename(context, inputs + outputs)
    for change, name, pin, dtype in retyped:
        value = pin.value
        graph.unpin(pin)
        retype(change, name, value, dtype)
    if retyped:
        model.forget_types(notes_hold=True)


def _sizes_as_shapes(context: Context) -> None:
    model, graph, options = context.model, context.model.graph, context.options
    named = list(map(graph.value, options.inputs))
    needed = needed_for((pin.target for pin in model.declared_outputs() if pin.target), set(named))
    keyed = [value for signature in model.signatures.values() for value in signature.input_values.values()]
    keeps_all = not (options.inputs or options.outputs or model.signatures)
    inputs = [*named, *keyed, *(value for value in graph.inputs if keeps_all or value.node in needed)]
    types = types_at(model, [value for value in inputs if value.fed])
    declared = {value: types.get(value, value.type).shape for value in inputs}
    given = {graph.value(name): shape for name, shape in options.input_shapes.items()}
    shapes, found = labels.sized(declared, given, options.sizes)
    labels.refuse_unknown((name for name in options.sizes if name not in found), declared.values())
    context.options = options._replace(input_shapes={value.name: shape for value, shape in shapes.items()}, sizes={})


# Names


def new_names(rename: Mapping[str, str], ports: Sequence[Port]) -> list[tuple[Port, str]]:
    """Each port that is named, with its new name."""
    found = [(port, new) for old, new in rename.items() for port in ports_named(old, ports, "rename")]
    seen: dict[tuple[str, int], str] = {}
    for port, new in found:
        if seen.setdefault((port.name, id(port.keys)), new) != new:
            raise GirError(f"--rename gives {port.name!r} two names")
    return found


def rekeyed(side: Mapping[str, T], names: Mapping[str, str]) -> dict[str, T]:
    """The same in the same order, under new keys."""
    new = {names.get(key, key): item for key, item in side.items()}
    for old in names.keys() & side.keys() if len(new) < len(side) else ():
        if sum(names.get(key, key) == names[old] for key in side) > 1:
            raise GirError(f"cannot rename {old!r}: the name {names[old]!r} is taken")
    return new


def _rename(context: Context, ports: Sequence[Port]) -> None:
    model, options = context.model, context.options
    changes = new_names(options.rename, ports)
    if not formats.named(options.target_format or model.format).has_signatures:
        # A port will have one name, whichever of its two the user has said.
        by_key = signatures_give_the_names(model, options.target_format) and bool(model.signatures)
        by_key = by_key and not any(pin.fixed for pin in model.graph.outputs)
        new = {port.value: name for port, name in changes}
        changes = [(port, new[port.value]) for port in ports if port.value in new and bool(port.keys) == by_key]
    for side in (side for signature in model.signatures.values() for side in signature):
        renamed = rekeyed(side, {port.name: name for port, name in changes if port.keys is side})
        side.clear()
        side.update(renamed)
    _rename_tensors(context, {port.value: name for port, name in changes if port.keys is None})


def _rename_tensors(context: Context, names: Mapping[Value, str]) -> None:
    graph, options = context.model.graph, context.options
    spelled = {name: graph.find_value(name) for name in (*options.inputs, *options.outputs, *options.input_shapes)}
    graph.dialect.rename_ports(graph, {value.name: name for value, name in names.items()})
    with Edit(graph, rule="--rename") as edit:
        for value, name in names.items():
            if name != (legal := graph.dialect.legal_name(name)):
                raise GirError(f"{name!r} cannot be a name in {graph.dialect.title}; try {legal!r}")
            _name_pins(value.pins, name)
            if graph.dialect.names_values or len(value.node.outputs) == 1:
                edit.rename(value, name)
            elif (source := behind_port(value)) is not value:
                edit.redirect(value, source)
                edit.move_pins(value.pins, source)
                edit.rename(source, name)
            else:  # It is known by its node's name, which the other results share.
                edit.keep(alias := edit.native("Identity", value), name)
                edit.move_pins(value.pins, alias)

    def renamed(name: str) -> str:
        value = spelled[name]
        return names.get(value, name) if value else name

    context.options = options._replace(
        inputs=list(map(renamed, options.inputs)),
        outputs=list(map(renamed, options.outputs)),
        input_shapes={renamed(name): shape for name, shape in options.input_shapes.items()},
    )


def _name_pins(pins: Iterable[Pin], name: str) -> None:
    for pin in pins:
        pin.fixed = pin.keeps
        if pin.role == "output":
            pin.name = name


# Element types


def retype(change: Callable[[Value, DType], None], name: str, value: Value, dtype: DType) -> None:
    try:
        require(value.type.kind is Kind.TENSOR, f"it is a {value.type}")
        if value.dtype is not dtype:
            require(not (isinstance(value.op, Input) and _is_output(value)), "it is both an input and an output")
            change(value, dtype)
    except Decline as reason:
        raise GirError(f"cannot make {name!r} {dtype}: {reason}") from None


def _is_output(value: Value) -> bool:
    return any(pin.target is value for pin in value.node.graph.model.declared_outputs())


def cast_input(value: Value, dtype: DType, convert: Convert | None = None) -> None:
    graph, old = value.node.graph, value.dtype
    require(isinstance(value.op, Input), "it is one of a node's several results; give it a name with --rename")
    require(not value.node.operands, "it has a default; --set or --freeze-defaults makes it a constant")
    graph.set_attrs(value.node, graph.dialect.make_input(graph, kind := Type(dtype, value.shape)).attrs)
    inference.assume(value, kind)
    with Edit(graph, value.node, "input_type") as edit:
        edit.changes_types = True
        edit.redirect(value, convert(edit, value) if convert else edit(Cast(old), value))


def cast_output(value: Value, dtype: DType, convert: Convert | None = None) -> None:
    graph = value.node.graph
    graph.dialect.retype_output(graph, value.name, dtype)
    has_port = not graph.dialect.names_values and len(value.node.outputs) > 1
    with Edit(graph, value.node, "output_type") as edit:
        edit.changes_types, edit.removes_dead = True, False
        cast = edit.adopt(convert(edit, value) if convert else edit(Cast(dtype), value))
        if has_port and any(pin.role == "signature" for pin in value.pins):
            edit.keep(cast)  # A cast cannot bear a name such as `call:1`, and callers know the key.
            edit.move_pins(value.pins, cast)
        else:
            require(not (has_port and value.index), "it is one of a node's several results; name it with --rename")
            edit.replace(value, cast)
            edit.redirect(cast, value, value.uses)
