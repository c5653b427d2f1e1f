"""Options that mean the same in every command. Nothing heavy is imported until a command runs."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gir
from gir.io import formats
from gir.io.files import as_path
from gir.options import FOR_PORTS, flag_of

if TYPE_CHECKING:
    from gir.exporters.writer.plan import Writer

_NAMING = ("output", "format", "report", "segments", "initial_state", "checkpoint", "device", "graph", "around")


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def input_shape(text: str) -> tuple[str, list[int | str]]:
    name, equals, shape = text.rpartition("=")
    if not equals or not name.strip():
        raise argparse.ArgumentTypeError(f"expected NAME=SIZES, such as x=1,224,224,3, not {text!r}")
    sizes = names(shape.strip().strip("[]()"))
    return name.strip(), list(map(_size, sizes))


def assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not name.strip():
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    return name.strip(), value


def assignments(text: str) -> list[tuple[str, str]]:
    """Several may be given at once, where a value has no commas."""
    return [(name, value.strip()) for name, value in map(assignment, names(text) or [text])]


def add_model(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    """The model to read."""
    parser.add_argument("model", nargs="?" if optional else None, help="a model file or a SavedModel's folder")
    parser.add_argument("--tags", type=names, help="which of a SavedModel's metagraphs (default: serve)")


def add_interface(parser: argparse.ArgumentParser) -> None:
    """Which part of the model to keep."""
    add = parser.add_argument
    add("--inputs", type=names, action="extend", default=[], metavar="A,B", help="the tensors that will be fed")
    add("--outputs", type=names, action="extend", default=[], metavar="C,D", help="the tensors that will be fetched")
    add(
        "--input-shape",
        type=input_shape,
        action="append",
        default=[],
        metavar="X=1,224,224,3",
        help="fix an input's sizes; a name or -1 leaves one free (repeatable)",
    )
    add("--signature", type=names, action="extend", default=[], metavar="KEY", help="the signatures to keep")
    add_constants(parser)


def add_constants(parser: argparse.ArgumentParser) -> None:
    """What to fix of the inputs."""
    add = partial(parser.add_argument, default=[])
    add(
        "--set",
        type=assignment,
        action="append",
        metavar="X=VALUE",
        help="make an input a constant: false, 0.5, [1,2] or a .npy file (repeatable)",
    )
    add("--size", type=assignments, action="extend", metavar="NAME=N", help="fix a size by its name, in every input")


def _types(text: str) -> list[tuple[str, str]]:
    """A type alone is for every float input or output, which the library spells `*`."""
    return [("*", text)] if text.isidentifier() else assignments(text)


def add_ports(parser: argparse.ArgumentParser, quantizes: bool = False) -> None:
    """What the result calls its inputs and outputs, and their types."""
    add = partial(parser.add_argument, type=assignments, action="extend", default=[])
    add("--rename", metavar="OLD=NEW", help="rename an input or an output; other options take the old name")
    add, alone = partial(add, type=_types) if quantizes else add, "; int8 alone quantizes all, for TFLite" * quantizes
    add("--input-type", metavar="X=TYPE", help=f"take an input in another element type, such as ids=int32{alone}")
    add("--output-type", metavar="Y=TYPE", help=f"give an output in another element type{alone}")


def add_surgery(parser: argparse.ArgumentParser, quantizes: bool = False) -> None:
    """What a command that writes a model may change in it, beside what it computes."""
    add_ports(parser, quantizes)
    add = parser.add_argument
    add(
        "--metadata",
        type=assignment,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="record this in the file",
    )
    add("--strip-metadata", action="store_true", help="remove doc strings, metadata, stack traces and debug info")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--external-data", action="store_true", help="write the weights to a file of their own")
    add("--inline-data", action="store_true", help="write the weights into the ONNX file itself")


def add_expose_state(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--expose-state", action="store_true", help="turn variables that change into inputs and outputs"
    )


def add_state(parser: argparse.ArgumentParser) -> None:
    """For a command that calls `plan_initial_state`."""
    add_expose_state(parser)
    parser.add_argument("--initial-state", metavar="FILE.npz", help="write what to feed those inputs first")


def add_output(parser: argparse.ArgumentParser, required: bool = True) -> None:
    """The model to write."""
    add = parser.add_argument
    add(
        "-o",
        "--output",
        required=required,
        help="a .onnx, .tflite, .pb, .pbtxt, .meta or .meta.pbtxt file, or a folder",
    )
    add("--format", help="the output's format, if its name does not say")
    add("--force", action="store_true", help="let a serving-only SavedModel replace the one it was made from")
    add("--add-shapes", action="store_true", help="write the inferred shapes out")


def add_json(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_verbosity(parser: argparse.ArgumentParser, verbose: str = "") -> None:
    """How much a command that rewrites a model prints. JSON has everything, and is all that is printed."""
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("-q", "--quiet", action="store_true", help="print nothing but notes and errors")
    if verbose:
        choice.add_argument("-v", "--verbose", action="store_true", help=verbose)
    add_json(parser)


def needs(args: argparse.Namespace, condition: object, what: str, *options: str) -> None:
    """Refuse these options, which have no default, where they would do nothing."""
    for option in () if condition else options:
        if (value := getattr(args, option)) is not None and value is not False and value != []:
            args.fail(f"--{option.replace('_', '-')} does nothing {what}")


def refuse_empty(args: argparse.Namespace) -> None:
    """An empty name is a shell variable that was never set, and must not pass for an option that was left out."""
    # Scripts for freeze_graph pass every flag, the unused ones empty.
    for option in () if getattr(args, "output_graph", None) else _NAMING:
        if getattr(args, option, None) == "":
            args.fail(f"{flag_of(option)} needs a name, and was given an empty one")


def given(args: argparse.Namespace, *options: str) -> dict[str, Any]:
    """Those of the options that were given, as keywords."""
    return {name: value for name in options if (value := getattr(args, name, None)) is not None}


def load_pair(first: str, second: str, tags: list[str] | None) -> tuple[gir.Model, gir.Model]:
    """Two models to compare. The tags are for whichever is a SavedModel."""

    def is_saved_model(path: Path) -> bool:
        return path.stem == "saved_model" or any(any(path.glob(f"{up}saved_model.pb*")) for up in ("", "[0-9]*/"))

    for_first, for_second = (is_saved_model(as_path(path)) for path in (first, second))
    first_tags, second_tags = tags if for_first or not for_second else None, tags if for_second else None
    return gir.load(first, first_tags), gir.load(second, second_tags)


def output_format(args: argparse.Namespace) -> formats.Format:
    """Without -o, the output is freeze_graph's, which is a GraphDef whatever its name."""
    if not args.output:
        return formats.named(args.format or "graphdef")
    return formats.for_output(as_path(args.output), args.format)


def interface_options(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of `Options` that `add_interface` gives, and `add_surgery` if the command has that."""
    return {
        "inputs": args.inputs,
        "outputs": args.outputs,
        "input_shapes": dict(args.input_shape),
        "signatures": args.signature,
    } | surgery_options(args)


def surgery_options(args: argparse.Namespace) -> dict[str, Any]:
    """Those of `add_constants`, `add_ports`, `add_surgery` and `add_state` that were given."""
    options: dict[str, Any] = {name: True for name in ("strip_metadata", "expose_state") if getattr(args, name, False)}
    if hasattr(args, "initial_state"):
        needs(args, args.expose_state, "without --expose-state", "initial_state")
        if args.expose_state and getattr(args, "verify", False):
            args.fail("--verify cannot compare a model that keeps its state with one that is fed it")
    for option, read in _ASSIGNED.items():
        flag = flag_of(option)
        pairs = getattr(args, flag[2:].replace("-", "_"), [])
        last = dict(pairs)
        for name in (name for name, text in pairs if last[name] != text):
            args.fail(f"{flag} is given twice for {name!r}")
        options |= {option: {name: read(text) for name, text in last.items()}} if pairs else {}
    return options


def plan_initial_state(args: argparse.Namespace, writer: Writer, report: gir.Report) -> None:
    if args.initial_state is None:
        return
    import numpy as np

    if unknown := [state.input for state in report.state if state.initial is None]:
        raise gir.GirError(
            f"the model has no first value for {unknown[0]!r}; if there is a checkpoint, use --checkpoint"
        )
    arrays: dict[str, Any] = {state.input: state.initial for state in report.state}
    np.savez(archive := BytesIO(), **arrays)
    writer.file(as_path(args.initial_state), archive.getvalue())


def external_data(args: argparse.Namespace) -> bool | None:
    """As `save` takes it."""
    return bool(args.external_data) if args.external_data or args.inline_data else None


def _constant(text: str) -> Any:
    """Other text is read once the input's type is known."""
    if not text.lower().endswith(".npy"):
        return text
    from gir.api.arrays import read_array

    return read_array(text)


def _size(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


_ASSIGNED: dict[str, Callable[[str], Any]] = {
    "set": _constant,
    "sizes": _size,
    **dict.fromkeys((*FOR_PORTS, "metadata"), str),
}
