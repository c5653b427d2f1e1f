"""Write each package's index.json, which gir/discovery.py explains. With `--check`, name those that are stale."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from gir import dialects, ops
from gir.discovery import Index, Table, index_of
from gir.io.formats import FORMATS
from gir.passes.manager import registry
from gir.passes.manager.triggers import triggers_of

Sections = dict[str, dict[str, list[str]]]


def modules_of(entry: registry.Pass) -> list[str]:
    """Other modules may add rules to a set."""
    rules = entry.rules if isinstance(entry, registry.RuleSet) else []
    return [entry.home, *(rule.function.__module__ for rule in rules)]


def indexes() -> Iterator[tuple[Index, Sections]]:
    for name in dict.fromkeys(row.dialect for row in FORMATS.values()):  # First, so that nothing affects their order.
        tables = [table for table in vars(dialects.named(name)).values() if isinstance(table, Table)]
        yield tables[0].index, {table.section: table.homes() for table in tables}
    yield index_of("gir.ops"), {"classes": {name: [getattr(ops, name).__module__] for name in dir(ops)}}
    yield registry.INDEX, {"passes": {name: modules_of(entry) for name, entry in registry.all_passes().items()}}
    triggers: dict[str, list[str]] = {}
    for entry in registry.default_rule_sets():
        for rule in entry.rules:
            for trigger in triggers_of(rule.pattern):
                triggers.setdefault(trigger, []).extend(modules_of(entry))
    yield registry.RULES_INDEX, {"triggers": triggers}


def spelled(index: Index, sections: Sections) -> dict[str, dict[str, str]]:
    def relative(module: str) -> str:
        return module.removeprefix(index.package) if module.startswith(f"{index.package}.") else module

    return {
        section: {key: " ".join(map(relative, dict.fromkeys(homes[key]))) for key in sorted(homes)}
        for section, homes in sections.items()
    }


def write() -> None:
    for index, sections in list(indexes()):
        text = json.dumps({"sizes": index.sizes(), **spelled(index, sections)}, indent=0)
        Path(index.file).write_text(text + "\n", encoding="utf-8", newline="\n")


def stale() -> Iterator[str]:
    """Sizes do not count, so that an edit which registers nothing new fails no test."""
    for index, sections in indexes():
        written = json.loads(Path(index.file).read_bytes())
        if written.pop("sizes").keys() != index.sizes().keys() or written != spelled(index, sections):
            yield f"{index.file} is stale; run scripts/generate_reference.py"


if __name__ == "__main__":
    if sys.argv[1:] == ["--check"]:
        sys.exit("\n".join(stale()) or None)
    write()
