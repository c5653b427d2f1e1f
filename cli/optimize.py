"""Make a model smaller and faster without changing its answers.

example:
  gir optimize frozen.pb -o small.pb --inputs image --outputs logits
"""

from __future__ import annotations

import argparse

from gir.cli import arguments


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    arguments.add_output(parser)
    arguments.add_interface(parser)
    add = parser.add_argument
    add("--passes", help="run these passes in place of the default pipeline")
    add("--skip", type=arguments.names, action="extend", default=[], help="passes or rules to leave out")
    add("--fast-math", action="store_true", help="allow rewrites that may change NaNs, signed zeros or rounding")
    add("--freeze-defaults", action="store_true", help="treat inputs that have a default as constants")
    add("--strip-debug", action="store_true", help="remove assertions, prints and debugging notes")
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from gir import formats
    from gir.api.io import as_path, save
    from gir.api.optimize import optimize

    target = formats.for_output(as_path(args.output), args.format)
    model = arguments.load_model(args)
    report = optimize(
        model,
        passes=args.passes and args.passes.split(),
        skip=args.skip,
        fast_math=args.fast_math,
        freeze_defaults=args.freeze_defaults,
        strip_debug=args.strip_debug,
        target_format=target.name,
        **arguments.interface_options(args),
    )
    save(model, args.output, args.format, args.add_shapes)
    print(report)
