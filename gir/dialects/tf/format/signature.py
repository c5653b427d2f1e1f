"""An operator's or a function's signature: its ports, its attributes, and the types that it runs on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

from gir import dtypes
from gir.dialects.tf.format import codec
from gir.dtypes import DType
from gir.errors import Decline, require
from gir.ir.attributes import FunctionRef, Parameter, ReferenceDType, ShapeAttr
from gir.ir.tensor import Tensor
from gir.ir.types import Type

MAX_PORTS = 1 << 20
_ATTR_TYPES: dict[str, type | tuple[type, ...]] = {
    "int": int,
    "float": float,
    "bool": bool,
    "string": str,
    "list": tuple,
    "tensor": Tensor,
    "type": (DType, ReferenceDType),
    "shape": ShapeAttr,
    "func": FunctionRef,
}


class Port(NamedTuple):
    name: str
    dtype: int | str  # A type's code, or the attribute that holds a type or a list of types.
    repeats: str = ""  # The attribute that says how many there are.
    is_reference: bool = False


class OpSignature:
    def __init__(self, inputs: Sequence[Port], outputs: Sequence[Port], stateful: bool = False) -> None:
        self.inputs, self.outputs, self.stateful = inputs, outputs, stateful
        self.attr_kinds: dict[str, str] = {}
        self.defaults: dict[str, Any] = {}
        self.allowed: dict[str, list[int]] = {}
        self.kernels: list[dict[str, list[int]]] = []
        self.removed_in = 0
        # Attributes that follow from the operands.
        self.implied = {attr for port in inputs for attr in (port.dtype, port.repeats) if isinstance(attr, str)}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        inputs, outputs = ([Port(*port) for port in record[side]] for side in ("inputs", "outputs"))
        signature = cls(inputs, outputs, record["stateful"])
        for name, (kind, default, allowed) in record["attrs"].items():
            signature.attr_kinds[name], signature.allowed[name] = kind, allowed
            if default is not None:
                signature.defaults[name] = codec.decode_attr(bytes.fromhex(default))
        signature.kernels, signature.removed_in = record["kernels"], record["removed_in"]
        return signature

    @classmethod
    def from_op_def(cls, op_def: Any) -> Self:
        def ports(args: Any) -> list[Port]:
            return [Port(a.name, a.type or a.type_attr or a.type_list_attr, a.number_attr, a.is_ref) for a in args]

        signature = cls(ports(op_def.input_arg), ports(op_def.output_arg), op_def.is_stateful)
        for attr in op_def.attr:
            signature.attr_kinds[attr.name] = attr.type
            if attr.HasField("default_value"):
                signature.defaults[attr.name] = codec.attr_from_message(attr.default_value)
        return signature

    def _dtypes(self, port: Port, attrs: Mapping[str, Any]) -> Sequence[Any]:
        if isinstance(port.dtype, int):
            dtype: Any = codec.decode_dtype(port.dtype)
        else:
            dtype = attrs.get(port.dtype, self.defaults.get(port.dtype))
            if self.attr_kinds.get(port.dtype) == "list(type)":
                return dtype if type(dtype) is tuple else ()
        if port.is_reference and isinstance(dtype, DType):
            dtype = ReferenceDType(dtype)
        count = attrs.get(port.repeats, self.defaults.get(port.repeats)) if port.repeats else 1
        return [dtype] * count if isinstance(count, int) and count <= MAX_PORTS else ()

    def types(self, ports: Sequence[Port], attrs: Mapping[str, Any]) -> list[Type]:
        return [codec.port_type(dtype) for port in ports for dtype in self._dtypes(port, attrs)]

    @cached_property
    def _attr_types(self) -> dict[str, Any]:
        kinds = self.attr_kinds.items()
        return {name: (_ATTR_TYPES.get(kind.partition("(")[0], object), Parameter) for name, kind in kinds}

    def check(self, input_count: int, attrs: Mapping[str, Any]) -> None:
        """Decline unless a node's inputs and attributes are of the number and kinds declared."""
        wanted = self._attr_types
        for name, value in attrs.items():
            if not isinstance(value, wanted.get(name, object)):
                raise Decline("an attribute is of the wrong kind")
        if input_count != len(self.inputs):
            require(input_count == len(self._input_dtypes(attrs)), "its inputs do not fit its signature")

    def _input_dtypes(self, attrs: Mapping[str, Any]) -> list[Any]:
        return [dtype for port in self.inputs for dtype in self._dtypes(port, attrs)]

    def check_operands(self, op_type: str, operands: Sequence[DType], attrs: Mapping[str, Any]) -> None:
        """Decline unless a node has every attribute that it needs, and the operands that those declare."""
        for name, allowed in self.allowed.items():
            if (value := attrs.get(name, self.defaults.get(name))) is None:
                raise Decline(f"{op_type} needs the attribute {name}")
            if allowed and isinstance(value, DType) and codec.DTYPE_CODES.get(value) not in allowed:
                raise Decline(f"TensorFlow has no {op_type} for {value}")
        declared = self._input_dtypes(attrs)
        if declared != operands:
            require(len(declared) == len(operands), "its inputs do not fit its signature")
            for wanted, given in zip(declared, operands, strict=True):
                if isinstance(wanted, DType) and given is not wanted and dtypes.unknown not in (given, wanted):
                    raise Decline(f"{op_type} is declared for {wanted}, and given {given}")

    def output_labels(self, attrs: Mapping[str, Any]) -> list[str]:
        """How a function's body refers to each result, after the node's name."""
        return [f"{port.name}:{index}" for port in self.outputs for index in range(len(self._dtypes(port, attrs)))]

    def complete(self, op_type: str, operands: Sequence[DType], given: Mapping[str, Any]) -> dict[str, Any]:
        """The attributes of a new node, with those that follow from its operands."""
        attrs = {name: _as_kind(value, self.attr_kinds.get(name, "")) for name, value in given.items()}
        lists = [p for p in self.inputs if p.repeats or self.attr_kinds.get(str(p.dtype)) == "list(type)"]
        lengths = {p: len(self._dtypes(p, attrs)) for p in lists if (p.repeats or p.dtype) in attrs}
        spare = len(operands) - (len(self.inputs) - len(lists)) - sum(lengths.values())
        position = 0
        for port in self.inputs:
            length = lengths.get(port, spare // max(len(lists) - len(lengths), 1)) if port in lists else 1
            types, position = tuple(operands[position : position + length]), position + length
            require(len(types) == length and dtypes.unknown not in types, f"{op_type} needs operands of known types")
            if port.repeats:
                attrs[port.repeats] = length
            if port in lists and not port.repeats:
                attrs[str(port.dtype)] = types
            elif types:
                code = port.dtype
                dtype = codec.DTYPES[code] if isinstance(code, int) else attrs.setdefault(code, types[0])
                require(all(other is dtype for other in types), f"{op_type} needs {dtype} for its {port.name}")
        require(position == len(operands), f"{op_type} takes {position} operands")
        self._check_types(op_type, {**self.defaults, **attrs})
        return attrs

    def _check_types(self, op_type: str, attrs: Mapping[str, Any]) -> None:
        codes = {name: codec.DTYPE_CODES.get(value) for name, value in attrs.items() if isinstance(value, DType)}

        def satisfies(constraints: Mapping[str, list[int]]) -> bool:
            return all(codes[name] in allowed for name, allowed in constraints.items() if allowed and name in codes)

        runs = None not in codes.values() and (not self.kernels or any(map(satisfies, self.kernels)))
        listed = ", ".join(str(attrs[name]) for name in codes)
        require(runs and satisfies(self.allowed), f"TensorFlow has no {op_type} for {listed}")


def _as_kind(value: Any, kind: str) -> Any:
    if kind == "list(float)":
        return tuple(map(float, value))
    return {"float": float, "int": int, "bool": bool}[kind](value) if kind in ("float", "int", "bool") else value
