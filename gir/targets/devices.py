"""Device profiles: how fast a device is, which layouts it wants, and which operators it runs. They are TOML data."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from gir import dtypes
from gir.dtypes import DType
from gir.errors import GirError, did_you_mean
from gir.io import files
from gir.ir.node import Node

LAYOUTS = ("nchw", "nhwc")  # At any rank: channels first, and channels last.

_MAX_RATE = 1e30
_BUILT_IN = Path(__file__).with_name("profiles")


class LayoutRule(NamedTuple):
    operators: frozenset[str] | None = None  # None for all that have a data format.
    dtypes: frozenset[DType] | None = None
    supports: tuple[str, ...] = LAYOUTS
    prefers: str | None = None


class Profile(NamedTuple):
    """A device: its speeds, the layouts that it likes, and the operators and types that it supports."""

    name: str
    description: str = ""
    kind: str = "gpu"  # What TensorFlow's device strings call it.
    bandwidth: float = 0  # Bytes a second.
    peak: Mapping[DType, float] = {}  # Operations a second.
    matrix_peak: Mapping[DType, float] = {}  # For products and convolutions, where units of their own are faster.
    layouts: tuple[LayoutRule, ...] = ()
    operators: frozenset[str] | None = None  # What it runs; None for every operator that gir models.
    dtypes: frozenset[DType] | None = None
    int8_saturates: bool = True  # Whether a CPU adds pairs of 8-bit products in 16 bits, as x86 without VNNI does.

    def rate(self, dtype: DType, matrix: bool) -> float:
        """Peak operations a second. A type without a figure runs at float32's general rate."""
        return (matrix and self.matrix_peak.get(dtype)) or self.peak.get(dtype) or self.peak[dtypes.float32]

    def layout_rule(self, node: Node, dtype: DType) -> LayoutRule:
        """The first rule that covers the node."""
        for rule in self.layouts:
            if lists(rule.operators, node) and (rule.dtypes is None or dtype in rule.dtypes):
                return rule
        return LayoutRule()

    def for_node(self, node: Node) -> Profile:
        """The profile that the node runs under: this one, unless it is placed on another kind of device."""
        kind = placement(node)
        return self if kind in (None, self.kind) or kind not in ("cpu", "gpu") else load(kind)


def lists(operators: frozenset[str] | None, node: Node) -> bool:
    """Whether a list names the node's native or neutral operator."""
    return operators is None or node.op_type in operators or node.op.name in operators


def placement(node: Node) -> str | None:
    """The kind of device that the node is placed on, such as "cpu"."""
    for part in node.device.lower().split("/"):
        if part and not part.startswith(("job:", "replica:", "task:")):
            return part.removeprefix("device:").partition(":")[0].removeprefix("xla_").strip("*") or None
    return None


def built_in() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def load(device: str | os.PathLike[str] | Profile) -> Profile:
    """A built-in profile by name, or the one in a TOML file."""
    return device if isinstance(device, Profile) else _load(os.fspath(device), Path(), ())


def _load(name: str, folder: Path, extending: tuple[Path, ...]) -> Profile:
    if name.lower().endswith(".toml") or os.sep in name:
        return _read(folder / files.as_path(name), extending)
    return _read_built_in(name.lower())


@cache
def _read_built_in(name: str) -> Profile:
    if name not in (names := built_in()):
        hint = did_you_mean(name, names) or f"; use one of {', '.join(names)}, or a .toml file"
        raise GirError(f"there is no device {name!r}{hint}")
    return _read(_BUILT_IN / f"{name}.toml", ())


def _read(path: Path, extending: tuple[Path, ...]) -> Profile:
    import tomllib

    try:
        if files.real(path) in extending:
            raise GirError("it extends itself")
        table = tomllib.loads(files.read_text(path))
        base = Profile("")
        if "extends" in table:
            base = _load(_text("extends", table.pop("extends")), path.parent, (*extending, files.real(path)))
        profile = base._replace(name=path.stem, **{"description": "", **_fields("", table, _PROFILE_FIELDS)})
        if not profile.bandwidth or dtypes.float32 not in profile.peak:
            raise GirError('it needs `bandwidth` and `peak.float32`, or a base such as `extends = "gpu"`')
        return profile
    except OSError as error:
        raise GirError(f"cannot read the device profile {path}: {error.strerror}") from None
    except (GirError, ValueError, RecursionError) as error:
        raise GirError(f"the device profile {path}: {error}") from None


def _fields(prefix: str, table: Mapping[str, Any], readers: Mapping[str, Any]) -> dict[str, Any]:
    for key in table:
        if key not in readers:
            hint = did_you_mean(key, readers) or f"; the keys are {', '.join(readers)}"
            raise GirError(f"there is no key `{prefix}{key}`{hint}")
    return {key: readers[key](prefix + key, value) for key, value in table.items()}


def _expect(condition: object, key: str, what: str, value: Any) -> None:
    if not condition:
        raise GirError(f"`{key}` must be {what}, not {value!r}")


def _text(key: str, value: Any) -> str:
    _expect(isinstance(value, str) and value, key, "a string", value)
    return str(value)


def _flag(key: str, value: Any) -> bool:
    _expect(isinstance(value, bool), key, "true or false", value)
    return bool(value)


def _rate(key: str, value: Any) -> float:
    is_rate = type(value) in (int, float) and 1 <= value <= _MAX_RATE
    _expect(is_rate, key, f"a positive number from 1 to {_MAX_RATE:g}", value)
    return float(value)


def _rates(key: str, table: Any) -> dict[DType, float]:
    _expect(isinstance(table, dict), key, "a table of rates by element type", table)
    return {dtypes.named(name): _rate(f"{key}.{name}", value) for name, value in table.items()}


def _names(key: str, value: Any) -> frozenset[str]:
    _expect(isinstance(value, list) and all(isinstance(item, str) for item in value), key, "a list of strings", value)
    return frozenset(value)


def _dtypes(key: str, value: Any) -> frozenset[DType]:
    return frozenset(map(dtypes.named, _names(key, value)))


def _layout(key: str, value: Any) -> str:
    _expect(value in LAYOUTS, key, '"nchw" or "nhwc"', value)
    return str(value)


def _supported(key: str, value: Any) -> tuple[str, ...]:
    _expect(_names(key, value), key, "a list of one or both layouts", value)
    return tuple(sorted({_layout(key, item) for item in value}))


def _rules(key: str, tables: Any) -> tuple[LayoutRule, ...]:
    _expect(isinstance(tables, list) and all(isinstance(t, dict) for t in tables), key, "[[layouts]] tables", tables)
    rules = tuple(LayoutRule(**_fields(f"{key}.", table, _RULE_FIELDS)) for table in tables)
    for rule in rules:
        _expect(rule.prefers in (None, *rule.supports), f"{key}.prefers", "a layout that it supports", rule.prefers)
    return rules


_RULE_FIELDS = {"operators": _names, "dtypes": _dtypes, "supports": _supported, "prefers": _layout}
_PROFILE_FIELDS = {
    "description": _text,
    "extends": _text,
    "kind": lambda key, value: _text(key, value).lower(),
    "bandwidth": _rate,
    "peak": _rates,
    "matrix_peak": _rates,
    "layouts": _rules,
    "operators": _names,
    "dtypes": _dtypes,
    "int8_saturates": _flag,
}
