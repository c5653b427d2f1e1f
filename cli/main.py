"""The `gir` command. Only the chosen command's module is imported."""

from __future__ import annotations

import argparse
import gc
import importlib
import io
import os
import sys
from collections.abc import Callable
from functools import partial

import gir

COMMANDS = {
    "optimize": "freeze, inline, prune, fold, simplify and fuse",
    "convert": "copy within a framework's formats, or translate between TensorFlow and ONNX",
    "freeze": "turn variables into constants, and nothing else",
    "transform": "run a Graph Transform Tool command line",
    "summarize": "list a model's inputs, outputs, weights and operators",
    "cost": "estimate arithmetic, memory traffic and time on a device",
    "draw": "draw a graph as SVG or DOT",
    "explain": "say where a node came from, or why it was left alone",
    "diff": "compare two models by structure",
    "verify": "compare two models by their answers",
    "run": "evaluate a model with gir's own interpreter",
    "partition": "cut a model into accelerator segments",
    "passes": "list the passes and their parameters",
}
_OPEN_FILES = 10240


def main() -> None:
    _as_process(dispatch)


def transform_graph() -> None:
    _as_process(partial(run_command, "transform", "transform_graph"))


def summarize_graph() -> None:
    _as_process(partial(run_command, "summarize_graph", "summarize_graph"))


def compare_graphs() -> None:
    _as_process(partial(run_command, "compare_graphs", "compare_graphs"))


def freeze_graph() -> None:
    _as_process(partial(run_command, "freeze", "freeze_graph"))


def dispatch(arguments: list[str]) -> int:
    """Run a command line, and return its exit status."""
    if arguments and arguments[0] in COMMANDS:
        return run_command(arguments[0], f"gir {arguments[0]}", arguments[1:])
    listing = "\n".join(f"  {name:10} {summary}" for name, summary in COMMANDS.items())
    parser = argparse.ArgumentParser(
        "gir",
        usage="gir COMMAND [options]",
        description=f"A graph compiler for TensorFlow and ONNX models.\n\ncommands:\n{listing}",
        epilog="example:\n  gir optimize model.onnx -o small.onnx\n\n`gir COMMAND --help` lists a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"gir {gir.__version__}")
    _, unknown = parser.parse_known_args(arguments[:1])
    if unknown:
        from gir.errors import did_you_mean

        parser.error(f"there is no command {unknown[0]!r}{did_you_mean(unknown[0], COMMANDS)}")
    parser.print_help(sys.stderr)
    return 2


def run_command(module_name: str, program: str, arguments: list[str]) -> int:
    """A command's module gives its help as a docstring, and may set `FAILURE` to exit with another status than 1."""
    from gir.errors import GirError

    command = importlib.import_module(f"gir.cli.{module_name}")
    description, _, example = (command.__doc__ or "").partition("\nexample")
    parser = argparse.ArgumentParser(
        program,
        description=description,
        epilog=example and f"example{example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    command.configure(parser)
    parser.add_argument(
        "--plugin", action="append", default=[], metavar="FILE", help="a Python file with passes, rules or operators"
    )
    try:
        args = parser.parse_args(arguments)
        if args.plugin:
            from gir.api.plugins import load_plugins

            load_plugins(args.plugin)
        status: int | None = command.run(args)
    except SystemExit as stop:
        return getattr(command, "FAILURE", 2) if stop.code else 0
    except GirError as error:
        from gir.text import printable

        print(f"{program}: " + "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return getattr(command, "FAILURE", 1)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status or 0


def _as_process(command: Callable[[list[str]], int]) -> None:
    """Run a command with the settings that suit a short process, but not a library."""
    gc.disable()  # Scanning a large graph for cycles would only cost time.
    if sys.argv[1:2] != ["run"]:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin while numpy starts.
    if sys.platform != "win32":
        import resource

        # Some exporters write a file for each weight, and all stay open.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 < soft < _OPEN_FILES:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(_OPEN_FILES, hard) if hard > 0 else _OPEN_FILES, hard))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal's encoding may lack a name's characters.
    status = command(sys.argv[1:])
    gc.freeze()  # So would freeing it object by object.
    sys.exit(status)
