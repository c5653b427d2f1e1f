"""Check that imports point one way: cli -> api -> passes, importers, exporters -> gir, and down gir's own layers.

The modules of gir.ops, which are one layer, may not form a cycle.
A string that names a module counts as an import. Inside gir, an import for type checkers alone does not.
"""

import ast
import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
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

# From the bottom up. A module is in the layer with the longest name that it begins with.
LAYERS = [
    "errors text discovery dtypes sizes options",
    "io",
    "ir.types ir.tensor ir.attributes",
    "ops",
    "evaluate.folding",
    "ir",
    "targets dialects.nesting",
    "rewrite",
    "evaluate dialects",
    "analysis nx",
]
LAYER_OF = {f"gir.{name}": level for level, names in enumerate(LAYERS) for name in names.split()}
UPWARDS = {
    ("gir.ops.base", "gir.rewrite.patterns"): "`Op.of` makes a pattern",
    ("gir.ops.control", "gir.ir.inference"): "the types of a branch or a loop are those of its bodies",
    ("gir.ops.decomposed", "gir.evaluate.eager"): "its evaluator is its decomposition",
    ("gir.ops.composed", "gir.evaluate.sketch"): "its decomposition gives its shape rule and its cost",
    ("gir.ir.model", "gir.dialects"): "a model is made by its dialect's name",
    ("gir.ir.model", "gir.api.reports.draw"): "a notebook shows a model as a picture",
    ("gir.ir.graph", "gir.nx.view"): "a graph gives its `digraph`, whose changes are edits",
    ("gir.targets", "gir.dialects"): "a target knows which operators its dialect has",
    ("gir.rewrite.surgery", "gir.dialects.tf.format.names"): "it takes names as TensorFlow spells them",
}


def imported_modules(node: ast.AST, for_types: bool = False) -> Iterator[tuple[int, str, bool]]:
    """Each with its line, and whether only type checkers see it."""
    if isinstance(node, ast.Import):
        yield from ((node.lineno, alias.name, for_types) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from ((node.lineno, f"{'.' * node.level}{node.module}.{alias.name}", for_types) for alias in node.names)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str) and re.fullmatch(r"gir(\.\w+)+\.?", node.value):
        yield node.lineno, node.value, for_types
    for_types |= isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in ast.iter_child_nodes(node):
        yield from imported_modules(child, for_types)


def is_within(module: str, package: str) -> bool:
    return f"{module}.".startswith(f"{package}.")


def layer(module: str) -> str:
    return max((name for name in LAYER_OF if is_within(module, name)), key=len, default="")


def module_name(file: Path, root: Path) -> str:
    return ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")


def cycles(root: Path, package: str) -> Iterator[str]:
    files = {module_name(file, root): file for file in sorted(root.joinpath(*package.split(".")).rglob("*.py"))}
    imports = {own: set[str]() for own in files}
    for own, file in files.items():
        for _, module, for_types in imported_modules(ast.parse(file.read_text(encoding="utf-8"))):
            if not for_types and (found := [name for name in files if is_within(module, name)]):
                imports[own].add(max(found, key=len))
    imports[package] = files.keys() - {package}  # Asking the package for a name loads them all.
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        yield f"a cycle of imports: {' -> '.join(reversed(error.args[1]))}"


def violations(root: Path) -> Iterator[str]:
    for part, allowed in MAY_IMPORT.items():
        for file in sorted((root / part).rglob("*.py")):
            name, own = file.relative_to(root).as_posix(), module_name(file, root)
            tree = ast.parse("" if name in ENTRY_POINTS else file.read_text(encoding="utf-8"))
            for line, module, for_types in imported_modules(tree):
                top, second, *_ = [*module.split("."), ""]
                if any(own == importer and is_within(module, imported) for importer, imported in UPWARDS):
                    continue
                if top in PARTS or not top:
                    yield f"{name}:{line}: import {module} by its full name, starting with `gir.`"
                elif top == "gir" and second in PARTS - allowed:
                    yield f"{name}:{line}: {part} may not import gir.{second}"
                elif part == "gir" and not for_types and LAYER_OF.get(layer(module), 0) > LAYER_OF.get(layer(own), 0):
                    yield f"{name}:{line}: {layer(own) or own} may not import {layer(module)}"
    yield from cycles(root, "gir.ops")


if __name__ == "__main__":
    found = list(violations(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).resolve().parent.parent))
    sys.exit("\n".join(found) or None)
