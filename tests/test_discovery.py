"""A run imports only what it needs, and gives what it would with everything imported."""

import json
import os
import re
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

import gir
from gir.passes.manager import registry, triggers

ROOT = Path(__file__).parent.parent
RULE_CASES = sorted((ROOT / "tests" / "passes" / "rules").rglob("*.gir"))
NUMBERS = count()

MODEL = """model onnx graph(x: float32[2, 3]) {
  n = Neg(x)
  m = Neg(n)
  y = Tanh(m)
  return y
}"""


def in_new_process(code, *arguments):
    """Modules that were edited since the index was written are not imported for that."""
    start = "import sys, gir, gir.discovery; gir.discovery.Index.load_unlisted = lambda index: None"
    done = subprocess.run([sys.executable, "-c", start + code, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_the_indexes_are_current():
    script = ROOT / "scripts" / "generate_indexes.py"
    done = subprocess.run([sys.executable, script, "--check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_run_imports_only_what_its_model_reaches(tmp_path):
    gir.save(gir.parse(MODEL), tmp_path / "in.onnx")
    code = """
from gir.cli.main import dispatch
assert dispatch(["optimize", sys.argv[1], "-o", sys.argv[2]]) == 0
print(*sys.modules)"""
    imported = set(in_new_process(code, tmp_path / "in.onnx", tmp_path / "out.onnx"))
    assert gir.load(tmp_path / "out.onnx").operator_counts() == {"Tanh": 1}
    assert {"gir.dialects.onnx.ops.elementwise", "gir.passes.rules.algebra.arithmetic"} <= imported
    unwanted = ["ops.forests", "ops.recurrent", "dialects.onnx.ops.control", "dialects.tf", "passes.translate"]
    unwanted += ["passes.rules.fusion.attention", "passes.rules.control.bodies", "passes.transform_tool"]
    assert not imported & {*(f"gir.{name}" for name in unwanted), "networkx", "onnx"}


def test_a_users_view_wins_over_one_that_is_imported_later():
    code = """
@gir.operator(onnx="Erf")
class Mine(gir.Op): ...
print(gir.parse(sys.argv[1]).graph.outputs[0].value.op.name)"""
    assert in_new_process(code, MODEL.replace("Tanh", "Erf")) == ["Mine"]


def test_passes_are_found_skipped_and_protected_before_they_are_imported():
    code = """
from gir.passes.manager import registry
print(*(rule.name for rule in registry.find("fuse_attention").rules))
print(gir.optimize(gir.parse(sys.argv[1]), skip=["arithmetic"]).after["Neg"])
try:
    gir.RuleSet("fuse_windows", "")
except gir.GirError:
    print("taken")"""
    names = [rule.name for rule in registry.find("fuse_attention").rules]
    assert in_new_process(code, MODEL) == [*names, "2", "taken"]


@pytest.mark.parametrize("file", RULE_CASES, ids=lambda file: file.stem)
def test_the_triggered_rule_sets_do_what_all_would(file, monkeypatch):
    everything = registry.default_rule_sets()

    def simplified(text, homes):
        monkeypatch.setattr(triggers, "import_modules", homes.update)
        monkeypatch.setattr(registry, "loaded_rule_sets", lambda: [each for each in everything if each.home in homes])
        model = gir.parse(text)
        return gir.optimize(model, passes="simplify", fast_math=True).trace.fired, gir.to_text(model)

    texts = re.findall(r"(?m)^case .+\n((?:.*\n)+?)becomes$", file.read_text(encoding="utf-8"))
    assert texts
    for text in texts:
        assert simplified(text, set()) == simplified(text, {each.home for each in everything})


class Package:
    """Its modules each add their own name to the table, under some keys."""

    def __init__(self, folder):
        self.name = f"registering_{next(NUMBERS)}"
        self.folder = folder / self.name
        self.folder.mkdir()
        (self.folder / "__init__.py").write_text("from gir.discovery import Table\ntable = Table(__name__, 'rows')")
        for module, keys in {"first": "a b", "second": "b", "third": "c"}.items():
            self.write(module, keys)
        sizes = {f".{file.stem}": file.stat().st_size for file in self.folder.glob("[a-z]*.py")}
        rows = {"a": ".first", "b": ".first .second", "c": ".third"}
        (self.folder / "index.json").write_text(json.dumps({"sizes": sizes, "rows": rows}))

    def write(self, module, keys):
        (self.folder / f"{module}.py").write_text(f"from . import table\ntable.add({keys.split()}, {module!r})")

    @property
    def table(self):
        return __import__(self.name).table

    @property
    def imported(self):
        return [name.partition(".")[2] for name in sys.modules if name.startswith(f"{self.name}.")]


@pytest.fixture
def package(tmp_path, monkeypatch):
    made = Package(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return made


def test_a_key_imports_its_modules_and_no_others(package):
    assert "z" not in package.table and package.imported == []
    assert package.table["a"] == "first" and package.imported == ["first"]
    assert dict(package.table) == {"a": "first", "b": "second", "c": "third"}


def test_the_order_of_entries_is_not_that_of_imports(package):
    __import__(f"{package.name}.second")
    assert package.table.every("b") == ("second", "first")
    package.table.add(["b"], "own")
    assert package.table.every("b") == ("own", "second", "first")


def test_a_stale_index_hides_nothing(package):
    package.write("new", "d")
    package.write("third", "c e")
    os.remove(package.folder / "second.py")
    assert [package.table.get(key) for key in "bde"] == ["first", "new", "third"]


def test_nor_does_a_damaged_one(package):
    (package.folder / "index.json").write_text("<<<<<<<")
    assert package.table.every("b") == ("second", "first")


def test_a_missing_import_in_a_module_is_not_swallowed(package):
    (package.folder / "third.py").write_text("import absent_dependency")
    with pytest.raises(ModuleNotFoundError, match="absent_dependency"):
        package.table.get("c")
