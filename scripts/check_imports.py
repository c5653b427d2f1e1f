"""Check that imports point one way: cli -> api -> passes, importers, exporters -> gir."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

MIDDLE = {"passes", "importers", "exporters"}
MAY_IMPORT = {
    "gir": set(),
    **{part: {part} for part in MIDDLE},
    "api": {"api", *MIDDLE},
    "cli": {"cli", "api", *MIDDLE},
}
PARTS = MAY_IMPORT.keys() - {"gir"}
ENTRY_POINTS = {"gir/__init__.py", "gir/__main__.py"}  # They only re-export and dispatch.


def imported_modules(file: Path) -> Iterator[tuple[int, str]]:
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.lineno, f"{'.' * node.level}{node.module}.{alias.name}") for alias in node.names)


def violations(root: Path) -> Iterator[str]:
    for part, allowed in MAY_IMPORT.items():
        for file in sorted((root / part).rglob("*.py")):
            name = file.relative_to(root).as_posix()
            for line, module in imported_modules(file) if name not in ENTRY_POINTS else ():
                top, second, *_ = [*module.split("."), ""]
                if top in PARTS or not top:
                    yield f"{name}:{line}: import {module} by its full name, starting with `gir.`"
                elif top == "gir" and second in PARTS - allowed:
                    yield f"{name}:{line}: {part} may not import gir.{second}"


if __name__ == "__main__":
    found = list(violations(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).resolve().parent.parent))
    sys.exit("\n".join(found) or None)
