"""Make a model smaller and faster without changing its answers.

example:
  gir optimize frozen.pb -o small.pb --inputs image --outputs logits
"""

from __future__ import annotations

import argparse

from gir.cli import rewriting


def configure(parser: argparse.ArgumentParser) -> None:
    rewriting.configure(parser)
    parser.add_argument("--passes", help='run just these, such as "inline fold_constants"; see `gir passes`')


def run(args: argparse.Namespace) -> None:
    from gir.api.convert import optimize_for

    rewriting.run(args, optimize_for, passes=args.passes)
