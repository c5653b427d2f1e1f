"""What commands show while they work, and afterwards."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import gir
from gir.errors import Note
from gir.io import files
from gir.text import printable, size_text

_TABLE_ROWS = 12
_PROGRESS_AFTER_SECONDS = 1.0


def style(text: str, code: str) -> str:
    wanted = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return f"\033[{code}m{text}\033[0m" if wanted else text


@contextlib.contextmanager
def progress(args: argparse.Namespace) -> Iterator[Callable[[str], None]]:
    """Yields a function that names the stage under way. A bar appears only on a terminal, and only on long work."""
    if args.quiet or not sys.stderr.isatty():
        yield lambda stage: None
        return
    import threading

    stages, finished = ["reading"], threading.Event()

    def watch() -> None:
        if finished.wait(_PROGRESS_AFTER_SECONDS):
            return
        from tqdm import tqdm

        with tqdm(bar_format="{desc} {bar:20} {elapsed}", leave=False) as bar:
            while not finished.wait(0.1):
                # How many stages remain is not known, as conversion may repeat some.
                bar.desc, bar.n, bar.total = stages[-1], len(stages), len(stages) + 2
                bar.refresh()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield stages.append
    finally:
        finished.set()
        watcher.join()


def show(args: argparse.Namespace, result: Any, text: str | None = None) -> None:
    print(json.dumps(result.to_json(), indent=2) if args.json else text or result)


def show_report(args: argparse.Namespace, report: gir.Report, bytes_before: int, bytes_after: int) -> None:
    if args.json:
        print(json.dumps({**report.to_json(), "bytes_before": bytes_before, "bytes_after": bytes_after}, indent=2))
        return
    if not args.quiet:
        print("\n".join(_table(report, bytes_before, bytes_after, args.verbose)))
    show_notes(report.notes)


def show_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(f"note: {printable(note)}", file=sys.stderr)


@contextlib.contextmanager
def showing_notes() -> Iterator[None]:
    """Show the notes that the library gives as warnings like any others."""
    with warnings.catch_warnings():
        show_warning = warnings.showwarning

        def show_any(message: Any, category: type[Warning], *place: Any, **more: Any) -> None:
            if issubclass(category, Note):
                show_notes([str(message)])
            else:
                show_warning(message, category, *place, **more)

        warnings.simplefilter("always", Note)
        warnings.showwarning = show_any
        yield


def sparing_outputs(args: argparse.Namespace) -> contextlib.AbstractContextManager[object]:
    """If a file that the command writes is standard output, what the command prints goes to standard error."""
    names = (getattr(args, option, None) for option in ("output", "output_graph", "report"))
    is_taken = any(files.is_standard_output(files.as_path(name)) for name in names if name)
    return contextlib.redirect_stdout(sys.stderr) if is_taken else contextlib.nullcontext()


def _table(report: gir.Report, bytes_before: int, bytes_after: int, verbose: bool) -> Iterator[str]:
    before, after = report.before, report.after
    changed = sorted(
        (name for name in before | after if verbose or before[name] != after[name]),
        key=lambda name: (-abs(before[name] - after[name]), name),
    )
    shown = changed if verbose else changed[:_TABLE_ROWS]
    width = max([len(printable(name)) for name in shown] + [len("operators")]) + 2

    def row(label: str, old: Any, new: Any) -> str:
        return f"{label:{width}} {old:>9} {new:>9}"

    yield style(row("", "before", "after"), "2")
    for name in shown:
        yield style(row(printable(name), before[name], after[name]), "32" if after[name] < before[name] else "0")
    if rest := changed[len(shown) :]:
        yield row(f"{len(rest)} more", sum(before[name] for name in rest), sum(after[name] for name in rest))
    if report.steps:
        yield style(row("operators", before.total(), after.total()), "1")
    yield style(row("size", size_text(bytes_before), size_text(bytes_after)), "1")
    if verbose:
        yield from (f"pass {step.name}: {step.seconds:.3f} s, {step.operators} operators left" for step in report.steps)
        yield from (f"rule {name}: {count} times" for name, count in report.trace.fired.most_common())
