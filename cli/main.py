"""The `gir` command. Only the chosen command's module is imported."""

from __future__ import annotations

import argparse
import atexit
import contextlib
import gc
import importlib
import io
import os
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType

import gir
from gir.errors import GirError, did_you_mean
from gir.text import printable

COMMANDS = {
    "optimize": "freeze, inline, prune, fold, simplify and fuse",
    "convert": "copy within a framework's formats, or translate among TensorFlow, ONNX and TFLite",
    "freeze": "turn variables into constants, and nothing else",
    "quantize": "compute with fewer bits, within an error that you choose",
    "compose": "join two models into one",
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
_BY_SIGNAL = 128  # Plus its number.
_BROKEN_PIPE = 141


def dispatch(arguments: list[str]) -> int:
    """Run a command line, and return its exit status."""
    if arguments and arguments[0] in COMMANDS:
        return run_command(arguments[0], f"gir {arguments[0]}", arguments[1:])
    listing = "\n".join(f"  {name:10} {summary}" for name, summary in COMMANDS.items())
    parser = argparse.ArgumentParser(
        "gir",
        usage="gir COMMAND [options]",
        description=f"A graph compiler for TensorFlow, ONNX and TFLite models.\n\ncommands:\n{listing}",
        epilog="example:\n  gir optimize model.onnx -o small.onnx\n\n`gir COMMAND --help` lists a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"gir {gir.__version__}")
    _, unknown = parser.parse_known_args(arguments[:1])
    if unknown:
        parser.error(f"there is no command {unknown[0]!r}{did_you_mean(unknown[0], COMMANDS)}")
    parser.print_help(sys.stderr)
    return 2


def parser_for(module_name: str, program: str) -> argparse.ArgumentParser:
    """A command's module gives its help as a docstring."""
    command = importlib.import_module(f"gir.cli.{module_name}")
    description, _, example = (command.__doc__ or "").partition("\nexample")
    parser = argparse.ArgumentParser(
        program,
        description=description,
        epilog=example and f"example{example}",
        formatter_class=partial(argparse.HelpFormatter, width=80),  # Else adding an option imports `shutil`.
        allow_abbrev=False,
    )
    command.configure(parser)
    parser.add_argument(
        "--plugin", action="append", default=[], metavar="FILE", help="a Python file with passes, rules or operators"
    )
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.set_defaults(fail=parser.error)
    return parser


def run_command(module_name: str, program: str, arguments: list[str]) -> int:
    """A command's module may set `FAILURE` to exit with another status than 1."""
    command = importlib.import_module(f"gir.cli.{module_name}")
    try:
        return _run(command, parser_for(module_name, program).parse_args(arguments)) or 0
    except SystemExit as stop:
        if isinstance(stop.code, int) and stop.code > _BY_SIGNAL:
            return stop.code
        return getattr(command, "FAILURE", 2) if stop.code else 0
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return _BROKEN_PIPE
    except GirError as error:
        message = str(error)
    except MemoryError:
        message = "there is not enough memory for this job"
    except OSError as error:
        message = f"{error.filename or 'standard output'}: {error.strerror or error}"
    with contextlib.suppress(OSError):
        print(f"{program}: " + "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
    return getattr(command, "FAILURE", 1)


def _run(command: ModuleType, args: argparse.Namespace) -> int | None:
    from gir.cli import arguments, terminal
    from gir.io import files

    arguments.refuse_empty(args)
    with files.recording(), terminal.showing_notes(), terminal.sparing_outputs(args):
        if args.plugin:
            gir.load_plugins(args.plugin)
        status: int | None = command.run(args)
        sys.stdout.flush()
    return status


def _with_roomy_stack(command: Callable[[list[str]], int]) -> int:
    """Python keeps frames in blocks of 16 KB, and maps and unmaps one whenever a call crosses their edge.

    A loop that happens to lie there is several times slower. After one large frame, the others share its block.
    """
    return command(sys.argv[1:])


_with_roomy_stack.__code__ = _with_roomy_stack.__code__.replace(co_stacksize=1 << 15)


def _as_process(command: Callable[[list[str]], int]) -> None:
    """Run a command with the settings that suit a short process, but not a library."""
    gc.disable()  # Scanning a large graph for cycles would only cost time.
    if sys.argv[1:2] != ["run"]:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin while numpy starts.
    # Results that a closed standard output cannot take are an error. Its number must not go to another file.
    sys.stdout = sys.stdout or open(os.open(os.devnull, os.O_RDONLY), "w")  # noqa: SIM115
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal's encoding may lack a name's characters.
    try:
        status = _with_roomy_stack(command)
    except SystemExit as stop:
        status = int(stop.code or 0)
    from gir.passes.manager import plugins

    # Freeing the graph and the modules object by object would cost time too, but others' code may count on it.
    is_abrupt = not (plugins.loaded or sys.getprofile() or sys.gettrace() or sys.flags.inspect)
    if is_abrupt:
        atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError as error:  # Python would try again on its way out, and print the exception.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            status = status or (_BROKEN_PIPE if isinstance(error, BrokenPipeError) else 1)
    gc.freeze()
    (os._exit if is_abrupt else sys.exit)(status)


main = partial(_as_process, dispatch)
transform_graph = partial(_as_process, partial(run_command, "transform", "transform_graph"))
summarize_graph = partial(_as_process, partial(run_command, "legacy.summarize_graph", "summarize_graph"))
compare_graphs = partial(_as_process, partial(run_command, "legacy.compare_graphs", "compare_graphs"))
freeze_graph = partial(_as_process, partial(run_command, "freeze", "freeze_graph"))
