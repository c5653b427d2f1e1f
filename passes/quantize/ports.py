"""Inputs and outputs that callers quantize and dequantize themselves, by the scales that the file has for them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from gir import dtypes
from gir.dtypes import DType
from gir.errors import Decline, GirError
from gir.ir.model import Model
from gir.ir.node import Value
from gir.ops.quantization import Dequantize, Quantize
from gir.ops.quantized import Levels
from gir.options import Options, flag_of
from gir.passes.interface.adapting import cast_input, cast_output, retype
from gir.passes.interface.ports import Port, input_ports, output_ports, ports_named
from gir.passes.manager.context import Context
from gir.passes.quantize.integers import fuse_integers
from gir.passes.quantize.stored import BYTES, levels_at

EVERY_FLOAT = "*"  # In place of a name.
_SIDES = {"input_types": input_ports, "output_types": output_ports}


class IntegerPorts:
    """The 8-bit types among those that the options ask for. `rest` has the options without them."""

    def __init__(self, options: Options, can_be_quantized: bool) -> None:
        self._asked: dict[str, Mapping[str, DType]] = {}
        self.rest, self._rename = options, options.rename
        for option in _SIDES:
            types = getattr(options, option)
            own = {name: dtype for name, dtype in types.items() if dtype in BYTES and can_be_quantized}
            if EVERY_FLOAT in types.keys() - own.keys():
                raise GirError(f"{flag_of(option)} needs a name, unless it is int8 or uint8 for a full-integer .tflite")
            self._asked[option] = own
            others: Any = {name: types[name] for name in types if name not in own}
            self.rest = self.rest._replace(**{option: others})

    def are_floats(self, model: Model) -> bool:
        """Whether any is, and so is to be quantized. The others are cast."""
        return any(port.value.dtype.is_float for option in _SIDES for port, _ in self._ports(model, option))

    def apply(self, model: Model) -> list[str]:
        """Returns notes."""
        notes = []
        for option, change in zip(_SIDES, (cast_input, cast_output), strict=True):
            for port, dtype in self._ports(model, option):
                if not port.value.dtype.is_float:
                    retype(change, port.name, port.value, dtype)
                    continue
                levels = _levels_beside(port, option == "input_types", dtype)
                convert = levels.dequantize if change is cast_input else partial(levels.quantize, dtype=dtype)
                retype(partial(change, convert=convert), port.name, port.value, dtype)
                scale, zero = levels.grid
                notes.append(f"{port.name!r} is {dtype}, with the scale {scale:.9g} and the zero point {zero}")
        if any(self._asked.values()):
            model.forget_types(notes_hold=True)
            fuse_integers(Context(model, Options()))
        return notes

    def _ports(self, model: Model, option: str) -> list[tuple[Port, DType]]:
        ports, asked = _SIDES[option](model), self._asked[option]
        found: dict[Value, tuple[Port, DType]] = {}
        for name in sorted(asked, key=EVERY_FLOAT.__eq__):
            if name != EVERY_FLOAT:
                named = ports_named(self._rename.get(name, name), ports, option)
            elif not (named := [port for port in ports if port.value.dtype.is_float]):
                raise GirError(f"{flag_of(option)}: the model has no float {option.removesuffix('_types')}")
            for port in named:
                found.setdefault(port.value, (port, asked[name]))
        return list(found.values())


def _levels_beside(port: Port, is_input: bool, dtype: DType) -> Levels:
    """Those of the widest range, if an input is quantized in several ways."""
    nodes = port.value.consumers if is_input else [port.value.node]
    choices = []
    for node in (node for node in nodes if isinstance(node.op, Quantize if is_input else Dequantize)):
        own = node.output.dtype if is_input else node.operands[0].dtype
        try:
            choices += [levels_at(node).retyped(own, dtype)] * (own in BYTES and port.value.dtype is dtypes.float32)
        except Decline:
            continue
    if not choices:
        why = f"the {nodes[0].op_type} {nodes[0].title!r} beside it computes in float" if nodes else "nothing reads it"
        raise GirError(f"cannot make {port.name!r} {dtype}: {why}")
    return max(choices, key=lambda levels: levels.grid[0])
