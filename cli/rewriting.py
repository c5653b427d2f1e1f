"""What `optimize` and `convert` share: their options, and reading, rewriting, checking and writing a model."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import gir
from gir.cli import arguments, terminal, verify
from gir.exporters.writer import room
from gir.io.files import as_path
from gir.options import DTYPES, FOR_LAYOUT, LAYOUTS

if TYPE_CHECKING:
    from gir.api.optimize import Job
    from gir.ir.model import Model
    from gir.passes.manager.pipeline import Report

_OPTIONS = ("opset", "skip", "fast_math", "freeze_defaults", "strip_debug", "dtype", "checkpoint")
_UNMEASURED = ("verify", "report", "samples", "seed", "tolerance", "rewriter_config", "initial_state")


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    arguments.add_output(parser)
    add_options(parser)
    add_budget(parser)
    parser.set_defaults(weights=None)
    arguments.add_surgery(parser)
    arguments.add_state(parser)
    parser.add_argument("--report", metavar="FILE.html", help="write a page that shows what changed")
    arguments.add_verbosity(parser, "list every operator, pass and rule")
    verify.add_verify(parser)


def add_options(parser: argparse.ArgumentParser) -> None:
    """The flags that steer the optimizer."""
    arguments.add_interface(parser)
    add = parser.add_argument
    add("--checkpoint", help="where the variables' values are: a prefix, one of its files, or its folder")
    add("--opset", type=int, help="the ONNX opset to write")
    add("--skip", type=arguments.names, action="extend", default=[], help="passes or rules to leave out")
    add("--fast-math", action="store_true", help="allow rewrites that may change NaNs, signed zeros or rounding")
    add("--freeze-defaults", action="store_true", help="treat inputs that have a default as constants")
    add("--strip-debug", action="store_true", help="remove assertions and prints")
    add("--dtype", choices=DTYPES, help="compute in this type where that is safe")
    add("--device", help="the target: a profile's name, such as cpu or gpu, or a TOML file")
    add("--layout", choices=LAYOUTS, type=str.lower, help="force this data layout")
    add("--inputs-as", choices=LAYOUTS, type=str.lower, help="take image inputs in this layout")
    add("--outputs-as", choices=LAYOUTS, type=str.lower, help="give image outputs in this layout")


def add_budget(parser: argparse.ArgumentParser) -> None:
    """The flags of a job that computes with fewer bits, and measures what that does."""
    add = parser.add_argument
    defaults = "default: 0.1; with --dtype, 0.01"
    add("--max-error", type=float, metavar="E", help=f"as a share of how much an output varies ({defaults})")
    add("--keep", type=arguments.names, action="extend", default=[], metavar="NODE", help="leave these in float32")


def options(args: argparse.Namespace) -> dict[str, Any]:
    """Those flags as keywords of `optimize`."""
    return {name: getattr(args, name) for name in _OPTIONS + FOR_LAYOUT} | arguments.interface_options(args)


def expecting_output(args: argparse.Namespace) -> AbstractContextManager[None]:
    """To be entered before the slow imports."""
    return room.expecting(as_path(args.output), as_path(args.model))


def run(
    args: argparse.Namespace, rewrite: Callable[[Model, str, Job], tuple[Model, Report]], chosen: Mapping[str, Any] = {}
) -> None:
    """`rewrite` is given the output's format. `chosen` has more keywords of `optimize`."""
    from gir.api.optimize import Job
    from gir.api.saving import plan_saving
    from gir.exporters.writer.plan import Writer

    arguments.needs(args, args.dtype, "without --dtype", "max_error", "keep")
    if args.dtype and (args.keep or args.max_error is not None or (args.data and not args.verify)):
        from gir.cli import quantize

        unheeded = [name for name in _UNMEASURED if hasattr(args, name)]
        arguments.needs(args, False, "where --dtype is measured, which reports the error itself", *unheeded)
        return quantize.run(args)
    target = arguments.output_format(args)
    with terminal.progress(args) as stage:
        model = gir.load(args.model, args.tags)
        before = model.copy() if args.report else model
        job = Job.of(**{**options(args), **chosen}, after_each=lambda step, context: stage(step.name))
        result, report = verify.run_job(
            args, model, lambda given, trace: rewrite(given, target.name, job._replace(trace=trace))
        )
        if args.tags and result.untouched and target.main_file:
            _refuse_tags_in_copy(args, result)
        stage("writing")
        with Writer(result.sources) as writer:
            apart = arguments.external_data(args)
            output = plan_saving(writer, result, args.output, target.name, args.add_shapes, args.force, apart)
            report.notes.extend(output.notes)
            arguments.plan_initial_state(args, writer, report)
            if args.report is not None:
                from gir.api.reports.page import report_page

                writer.file(as_path(args.report), report_page(report, before, result, args.device).encode())
    terminal.show_report(args, report, result.sources.size, output.size)


def _refuse_tags_in_copy(args: argparse.Namespace, model: Model) -> None:
    from gir.dialects.tf.format.envelope import saved_model_of

    if (source := saved_model_of(model)) and source.has_other_meta_graphs:
        args.fail("--tags does nothing in a copy, which keeps every metagraph")
