"""Make a model smaller and faster with integer arithmetic, within an error that you choose.

example:
  gir quantize model.onnx -o fast.onnx --data samples/ --max-error 0.05
"""

from __future__ import annotations

import argparse

import gir
from gir.cli import arguments, rewriting, terminal


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    arguments.add_output(parser)
    add = parser.add_argument
    add("--data", action="append", metavar="PATH", help="inputs by name: a folder of .npz files, or one (repeatable)")
    add("--weights", choices=("int8", "int4"), help="quantize only the weights, in blocks, as for a language model")
    rewriting.add_budget(parser)
    add("--interpret", action="store_true", help="measure with gir's interpreter even if the real runtime is installed")
    rewriting.add_options(parser)
    arguments.add_surgery(parser, quantizes=True)
    arguments.add_expose_state(parser)
    arguments.add_verbosity(parser, "list every layer that stays in float")


def run(args: argparse.Namespace) -> None:
    from gir.api.optimize import Job
    from gir.api.quantization.driver import Request, quantize_for
    from gir.api.saving import plan_saving
    from gir.exporters.writer.plan import Writer

    target = arguments.output_format(args)
    if "" in (args.data or ()):
        args.fail("--data needs a name, and was given an empty one")
    with terminal.progress(args) as stage:
        request = Request(args.data or None, args.max_error, args.weights, args.keep, args.interpret, stage)
        job = Job.of(**rewriting.options(args), **arguments.given(args, "passes"))
        result, report = quantize_for(gir.load(args.model, args.tags), target.name, job, request)
        stage("writing")
        with Writer(result.sources) as writer:
            apart = arguments.external_data(args)
            output = plan_saving(writer, result, args.output, target.name, args.add_shapes, args.force, apart)
            report.notes.extend(output.notes)
    if args.json or not args.quiet:
        terminal.show(args, report, report.text(args.verbose))
    terminal.show_notes(() if args.json else report.notes)
