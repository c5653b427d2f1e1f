"""Make a model smaller and faster without changing its answers.

example:
  gir optimize frozen.pb -o small.pb --inputs image --outputs logits
"""

from __future__ import annotations

import argparse

from gir.cli import arguments, rewriting


def configure(parser: argparse.ArgumentParser) -> None:
    rewriting.configure(parser)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--rewriter-config", help="Grappler's RewriterConfig or ConfigProto, as text or a file")
    choice.add_argument("--passes", help='run just these, such as "inline fold_constants"; see `gir passes`')


def run(args: argparse.Namespace) -> None:
    with rewriting.expecting_output(args):
        _optimize(args)


def _optimize(args: argparse.Namespace) -> None:
    from gir.api.optimize import optimize_for

    chosen = {"passes": args.passes}
    if args.rewriter_config is not None:
        from gir.api.compat.grappler import rewriter_options

        chosen = rewriter_options(args.rewriter_config)
        arguments.needs(args, chosen.get("dtype") in (None, args.dtype), "beside the config's own precision", "dtype")
    rewriting.run(args, optimize_for, chosen)
