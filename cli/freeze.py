"""Turn variables into constants, and drop what the outputs do not need. Also takes the flags of `freeze_graph`.

example:
  gir freeze model.ckpt.meta --checkpoint model.ckpt --outputs logits -o frozen.pb
"""

from __future__ import annotations

import argparse
from typing import Any

import gir
from gir.cli import arguments, terminal, verify
from gir.cli.legacy import conventions

_UNUSED = ("input_binary", "checkpoint_version", "restore_op_name", "filename_tensor_name")


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser, optional=True)
    arguments.add_output(parser, required=False)
    arguments.add_interface(parser)
    arguments.add_surgery(parser)
    arguments.add_state(parser)
    arguments.add_verbosity(parser)
    verify.add_verify(parser)
    parser.set_defaults(verbose=False)
    group = parser.add_argument_group("freeze_graph's flags, with - or _")

    def add(*names: str, **keywords: Any) -> None:
        spellings = (f"--{spelling}" for name in names for spelling in (name.replace("_", "-"), name))
        group.add_argument(*dict.fromkeys(spellings), **keywords)

    listed: dict[str, Any] = {"type": arguments.names, "default": [], "metavar": "A,B"}
    add("checkpoint", "input_checkpoint", help="the variables' values: a prefix, one of its files, or its folder")
    for source, what in (("graph", "a GraphDef"), ("meta_graph", "a metagraph"), ("saved_model_dir", "a SavedModel")):
        add(f"input_{source}", metavar="PATH", help=f"the model, as {what}")
    add("saved_model_tags", **listed, help="the same as --tags")
    add("input_saver", metavar="PATH", help="a SaverDef that matches variables to the checkpoint")
    add("output_graph", metavar="PATH", help="write a binary GraphDef here, whatever the name")
    add("output_node_names", **listed, help="the nodes to keep; signatures are then ignored")
    add("clear_devices", nargs="?", const=True, type=conventions.boolean, help="default: true with --output_graph")
    add("initializer_nodes", **listed, help="nodes that set variables after the checkpoint is read")
    add("variable_names_whitelist", "variable_names_allowlist", **listed, help="freeze only these")
    add("variable_names_denylist", "variable_names_blacklist", **listed, help="do not freeze these")
    for name in _UNUSED:
        add(name, nargs="?", metavar="X", help="accepted, and not needed")
    add("noclear_devices", dest="clear_devices", action="store_false", default=None, help=argparse.SUPPRESS)
    add("noinput_binary", action="store_true", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> None:
    # Given several, freeze_graph takes them in this order.
    sources = [*filter(None, (args.model, args.input_saved_model_dir, args.input_meta_graph, args.input_graph))]
    if not sources or (args.model and sources[1:]):
        args.fail("name the model to read, once")
    if bool(args.output) == bool(args.output_graph):
        args.fail("name the file to write, with either -o or --output_graph")
    arguments.needs(args, not args.tags, "beside --tags", "saved_model_tags")
    arguments.needs(args, not args.output_node_names, "beside --output_node_names", "signature")

    from gir.api.conversion.driver import rewrite_for
    from gir.api.freeze import use_saver
    from gir.api.loading import use_checkpoint
    from gir.api.saving import plan_saving
    from gir.exporters.writer.plan import Writer
    from gir.passes.interface.boundary import drop_signature

    output, target = args.output or args.output_graph, arguments.output_format(args)
    args.outputs = args.outputs + args.output_node_names

    asked = gir.Options.of(arguments.interface_options(args) | {"target_format": target.name})

    def job(model: gir.Model, trace: gir.Trace) -> tuple[gir.Model, gir.Report]:
        return rewrite_for(model, target.name, asked, lambda options: freeze(model, trace, options))

    def freeze(model: gir.Model, trace: gir.Trace, options: gir.Options) -> gir.Report:
        return gir.freeze(
            model,
            only=args.variable_names_whitelist,
            exclude=args.variable_names_denylist,
            initializers=args.initializer_nodes,
            clear_devices=not args.output if args.clear_devices is None else args.clear_devices,
            trace=trace,
            **options._asdict(),
        )

    # Scripts for freeze_graph pass its default tags whatever the model is.
    tags = args.tags or (args.saved_model_tags if args.saved_model_tags != ["serve"] else None)
    model = gir.load(sources[0], tags)
    use_checkpoint(model, args.checkpoint)
    if args.input_saver:
        use_saver(model, args.input_saver)
    for key in list(model.signatures) if args.output_node_names else ():
        drop_signature(model, key)
    model, report = verify.run_job(args, model, job)
    report.notes.extend(f"{other} was not read, since {sources[0]} has the graph" for other in sources[1:])
    with Writer(model.sources) as writer:
        apart = arguments.external_data(args)
        written = plan_saving(writer, model, output, target.name, args.add_shapes, args.force, apart)
        arguments.plan_initial_state(args, writer, report)
    report.notes.extend(written.notes)
    terminal.show_report(args, report, model.sources.size, written.size)
