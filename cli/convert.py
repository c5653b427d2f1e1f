"""Copy a model to another format: losslessly within a framework, or translated and optimized across them.

example:
  gir convert saved_model/ -o model.onnx
"""

from __future__ import annotations

import argparse

from gir.cli import rewriting

configure = rewriting.configure


def run(args: argparse.Namespace) -> None:
    with rewriting.expecting_output(args):
        from gir.api.conversion.driver import convert_with_report

        rewriting.run(args, convert_with_report)
