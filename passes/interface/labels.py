"""Turning sizes that are given by name into the shapes of inputs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gir.errors import GirError, did_you_mean
from gir.ir.node import Value
from gir.ir.types import Shape
from gir.ops.sources import has_default
from gir.text import listed

BATCH = "batch"  # Where no size has a name, this one still means something: each input's first.

Given = Sequence[int | str]


def sized(
    declared: Mapping[Value, Shape | None], given: Mapping[Value, Given], sizes: Mapping[str, int | str]
) -> tuple[dict[Value, Given], set[str]]:
    """`given`, which is `input_shapes` by value, with all that `sizes` changes; and the names that were found."""
    shapes = {value: _spelled(shape, given.get(value)) for value, shape in declared.items()}
    labels = {value: [_label(size) for size in shape] for value, shape in shapes.items()}
    if BATCH in sizes and not any(BATCH in own for own in labels.values()):
        for value in _batched(shapes):
            labels[value][0] = BATCH
    result, found = dict(given), set[str]()
    for value, own in labels.items():
        fixed = {axis: size for axis, label in enumerate(own) if (size := _size_of(label, sizes)) is not None}
        found.update(name for axis in fixed for name in (own[axis], *_names_in(own[axis])) if name in sizes)
        if fixed:
            # A file's other labels are not repeated, since sizes that a user names alike are taken to be equal.
            others = given.get(value) or [size if isinstance(size, int) else -1 for size in shapes[value]]
            result[value] = [fixed.get(axis, size) for axis, size in enumerate(others)]
    return result, found


def refuse_unknown(names: Iterable[str], shapes: Iterable[Shape | None]) -> None:
    """For the names that `sized` did not find among these shapes."""
    for name in names:
        labels = list(dict.fromkeys(filter(None, (_label(size) for shape in shapes for size in shape or ()))))
        hint = f"; they have {listed(labels)}" if labels else "; the file names none, so use --input-shape"
        raise GirError(f"--size: no input has a size named {name!r}{did_you_mean(name, labels) or hint}")


def _spelled(shape: Shape | None, given: Given | None) -> list[Any]:
    """A size that the user leaves free keeps its label."""
    if given is None or shape is None or len(given) != len(shape):
        return list(shape or () if given is None else given)
    return [old if new == -1 and _label(old) else new for old, new in zip(shape, given, strict=True)]


def _label(size: Any) -> str:
    return size if isinstance(size, str) else getattr(size, "name", None) or ""


def _batched(shapes: Mapping[Value, Sequence[Any]]) -> list[Value]:
    """The inputs whose first size is free or, if none is, all of them where they agree on it."""
    first = {value: shape[0] for value, shape in shapes.items() if shape and not has_default(value)}
    if any(map(_label, first.values())):
        return []
    free = [value for value, size in first.items() if not isinstance(size, int) or size < 0]
    return free or (list(first) if len(set(first.values())) == 1 else [])


def _size_of(label: str, sizes: Mapping[str, int | str]) -> int | str | None:
    """Exporters write sums and products too, such as `past + 1` for a decoder's mask."""
    if label in sizes:
        return sizes[label]
    terms = [[int(name) if name.isdecimal() else sizes.get(name) for name in term] for term in _terms(label)]
    numbers = [[factor for factor in term if isinstance(factor, int) and factor >= 0] for term in terms]
    return sum(map(math.prod, numbers)) if numbers == terms and not sizes.keys().isdisjoint(_names_in(label)) else None


def _terms(label: str) -> list[list[str]]:
    return [[factor.strip() for factor in term.split("*")] for term in label.split("+")]


def _names_in(label: str) -> list[str]:
    return [name for term in _terms(label) for name in term]
