"""Cutting a model into segments for an accelerator, and writing them out."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gir.analysis.annotated import annotation
from gir.api import saving
from gir.api.formats import saver_for
from gir.api.optimize import Job
from gir.errors import GirError, did_you_mean
from gir.exporters.writer.plan import Writer
from gir.io import formats
from gir.io.files import PathLike, as_path, real
from gir.ir.model import Model, collector_paused
from gir.ir.node import Node, Value
from gir.options import Options
from gir.passes.manager.pipeline import Pipeline
from gir.passes.partition.outlining import outline, standalone
from gir.passes.partition.segments import (
    Segment,
    Segmentation,
    check_annotation,
    find_segments,
    is_weight,
    profile_for,
    refusal_by,
)
from gir.passes.translate.refusals import Unsupported
from gir.targets import devices
from gir.text import printable

MANIFEST = "manifest.json"
_SEGMENTS = formats.named("onnx")  # What the builders of engines take.


class Port(NamedTuple):
    tensor: str  # In the partitioned model.
    name: str  # In the segment's own file.
    dtype: str
    shape: list[int | str | None] | None


class Part(NamedTuple):
    name: str  # Of the call, and of its function.
    nodes: list[str]
    inputs: list[Port]
    outputs: list[Port]
    model: Model | None  # In ONNX, with its weights, if that was asked for.
    annotation: Any = None  # What its nodes agree on, in a partition by an annotation.


class LeftOut(NamedTuple):
    node: str
    op_type: str
    reason: str


class Partition(NamedTuple):
    """A model's segments for a device, and the nodes that were left out, with the reasons."""

    device: str
    segments: list[Part]  # In an order they can run in.
    left_out: list[LeftOut]
    notes: list[str] = []  # From optimizing the model.

    def to_json(self) -> dict[str, Any]:
        def entry(part: Part) -> dict[str, Any]:
            ports = {side: [port._asdict() for port in getattr(part, side)] for side in ("inputs", "outputs")}
            row = {"name": part.name, "file": part.model and f"{part.name}.onnx", **ports, "nodes": part.nodes}
            if part.annotation is not None:
                row["annotation"] = json.loads(json.dumps(part.annotation, default=str))
            return row

        left_out = [row._asdict() for row in self.left_out]
        return {"device": self.device, "segments": [*map(entry, self.segments)], "left_out": left_out}

    def save(self, folder: PathLike) -> list[str]:
        """Write each segment as an ONNX file, and the manifest, in place of an earlier partition. Returns notes."""
        with Writer(*(part.model.sources for part in self.segments if part.model)) as writer:
            return self.plan_saving(writer, folder)

    def plan_saving(self, writer: Writer, folder: PathLike) -> list[str]:
        path = as_path(folder)
        earlier = _listed_files(path / MANIFEST)
        notes = []
        for part in self.segments:
            if part.model is None:
                raise GirError("the segments have no models of their own; partition with export=True")
            if os.path.lexists(file := path / f"{part.name}.onnx") and file not in earlier:
                raise GirError(f"{file} is there already, and no manifest lists it; choose another folder")
            notes += saving.plan_saving(writer, part.model, file).notes
        unused = earlier - {path / f"{part.name}.onnx" for part in self.segments}
        old_parts = {real(file): True for file in unused if not os.path.islink(file)}
        for file in list(old_parts):
            old_parts |= saver_for(_SEGMENTS).data_files(file)
        manifest = writer.output(path / MANIFEST, parts=old_parts)
        manifest.finish(json.dumps(self.to_json(), indent=2).encode() + b"\n")
        return notes + manifest.notes

    def text(self, every_node: bool = False) -> str:
        inside = sum(len(part.nodes) for part in self.segments)
        lines = [f"{len(self.segments)} segment(s) for {self.device}: {inside} of {inside + len(self.left_out)} nodes"]
        lines += [
            f"  {part.name}: {len(part.nodes)} nodes, {len(part.inputs)} input(s), {len(part.outputs)} output(s)"
            + ("" if part.annotation is None else f", annotated {part.annotation}")
            for part in self.segments
        ]
        lines += ["left out:"] * bool(self.left_out)
        if every_node:
            lines += [f"  {row.node} ({row.op_type}): {row.reason}" for row in self.left_out]
        else:
            counts = Counter((row.op_type, row.reason) for row in self.left_out)
            lines += [f"  {count} x {op_type}: {reason}" for (op_type, reason), count in counts.most_common()]
        return "\n".join(map(printable, lines))

    def __str__(self) -> str:
        return self.text()


def _listed_files(manifest: Path) -> set[Path]:
    """The segments of the partition that was saved here before."""
    if not os.path.lexists(manifest):
        return set()
    try:
        earlier = json.loads(manifest.read_bytes())
        listed = {manifest.with_name(entry["file"]) for entry in earlier["segments"] if earlier["device"]}
    except (OSError, ValueError, LookupError, TypeError):
        raise GirError(f"{manifest} is there already, and is not a partition's; choose another folder") from None
    return {file for file in listed if file.suffix == ".onnx" and os.path.isfile(file)}


@collector_paused()
def partition(
    model: Model,
    device: str | devices.Profile | None = None,
    *,
    by: str | None = None,
    supports: Callable[[Node], bool] | None = None,
    deny: Collection[str] = (),
    min_size: int | None = None,
    max_segments: int | None = None,
    export: bool = False,
    **keywords: Any,
) -> Partition:
    """Optimize a model in place, then turn each largest part that the device supports into a function.

    `supports` stands in for the profile's list of operators, and `deny` names operators or nodes to leave out. With
    `export`, each segment also gets an ONNX model of its own. The other keywords are those of `optimize`.

    The device is "tensorrt" and `min_size` is 3, unless `by` names an annotation. Then a segment's nodes agree on that,
    and only a device or a size that is given limits them.
    """
    profile = profile_for(device, by)
    if any(count is not None and count < 1 for count in (min_size, max_segments)):
        raise GirError("the least size of a segment and the most segments must each be at least 1")
    _check_names(model, deny)
    check_annotation(model, by)
    notes = Job.of(**keywords).run(model, keeps_model=True).notes
    by_profile = refusal_by(profile, supports, deny)
    unconvertible: dict[Node, str] = {}
    while True:
        found = find_segments(model.graph, lambda n: by_profile(n) or unconvertible.get(n), min_size, max_segments, by)
        known = len(unconvertible)
        models = [_as_onnx(segment, unconvertible) if export else None for segment in found.segments]
        if len(unconvertible) == known:
            return _outlined(model, profile.name if profile else "any device", found, models, by)._replace(notes=notes)


def _check_names(model: Model, deny: Collection[str]) -> None:
    if deny:
        names = {name for node in model.nodes() for name in (node.op_type, node.title)}
        names.update(model.dialect.known_op_types(), (op.__name__ for op in model.dialect.emitters))
        for name in deny:
            if name not in names:
                raise GirError(f"there is no operator or node {name!r} to deny{did_you_mean(name, names)}")


def _as_onnx(segment: Segment, unconvertible: dict[Node, str]) -> Model | None:
    """Notes the nodes that ONNX cannot express, if there are any."""
    model = standalone(segment)
    model.sources = segment.nodes[0].graph.model.sources.without_model_file()
    if model.dialect.name == _SEGMENTS.dialect:
        return model
    from gir.api.conversion.driver import convert_with_report

    graph = model.graph
    inputs, outputs = [value.name for value in graph.inputs], [pin.name for pin in graph.outputs]
    by_name = {node.name: node for node in segment.nodes}
    by_name.update(zip(outputs, (value.node for value in segment.outputs), strict=True))
    try:
        return convert_with_report(model, _SEGMENTS.name, Job(Options(inputs, outputs), Pipeline("extract")))[0]
    except Unsupported as unsupported:
        for node, reason in unsupported.nodes.items():
            for original in [by_name[node.name]] if node.name in by_name else segment.nodes:
                unconvertible[original] = f"it cannot be written as ONNX: {reason}"
        return None


def _outlined(
    model: Model, device: str, found: Segmentation, models: Sequence[Model | None], by: str | None
) -> Partition:
    left_out = [LeftOut(node.title, node.op_type, reason) for node, reason in found.left_out.items()]
    titles = [[node.title for node in segment.nodes] for segment in found.segments]
    reads = [[value for value in segment.inputs if not is_weight(value)] for segment in found.segments]
    types = {value: value.type for segment in found.segments for value in (*segment.inputs, *segment.outputs)}
    names, heirs = outline(model, found.segments)

    def ports(values: Sequence[Value], own: Sequence[Value] | None) -> list[Port]:
        rows = []
        for position, value in enumerate(values):
            kind, tensor = types[value], heirs.get(value, value).name
            shape = None if kind.shape is None else [s if isinstance(s, int) else s.name for s in kind.shape]
            rows.append(Port(tensor, tensor if own is None else own[position].name, kind.dtype.name, shape))
        return rows

    made = []
    for name, nodes, inputs, segment, own in zip(names, titles, reads, found.segments, models, strict=True):
        own_inputs, own_outputs = (own.graph.inputs, [pin.value for pin in own.graph.outputs]) if own else (None, None)
        agreed = None if by is None else annotation(segment.nodes[0], by)
        made.append(Part(name, nodes, ports(inputs, own_inputs), ports(segment.outputs, own_outputs), own, agreed))
    return Partition(device, made, left_out)
