"""Copy a model to another format: losslessly within a framework, or translated and optimized across them.

example:
  gir convert saved_model/ -o model.onnx
"""

from __future__ import annotations

import argparse

from gir.cli import arguments


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    arguments.add_output(parser)
    arguments.add_interface(parser)


def run(args: argparse.Namespace) -> None:
    from gir.api.io import save

    save(arguments.load_model(args), args.output, args.format, args.add_shapes)
