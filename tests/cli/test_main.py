import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from referees import assert_same, onnx_model, random, run

from gir.cli.main import COMMANDS, dispatch

MODEL = "g (float[n,2] x) => (float[n,2] y) { a = Identity(x)\n b = Tanh(a)\n y = Mul(b, w) }"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    onnx.save(onnx_model(MODEL, w=random(2)), "m.onnx")


def test_optimize_prints_before_and_after(capsys):
    assert dispatch(["optimize", "~/m.onnx", "-o", "~/out.onnx"]) == 0
    printed = capsys.readouterr()
    assert ["operators", "3", "2"] in [line.split() for line in printed.out.splitlines()]
    assert printed.err == "" and "\033" not in printed.out


def test_quiet_and_json(capsys):
    dispatch(["optimize", "m.onnx", "-o", "out.onnx", "-q"])
    assert capsys.readouterr().out == ""
    dispatch(["optimize", "m.onnx", "-o", "out.onnx", "--json"])
    assert json.loads(capsys.readouterr().out)["operators_after"] == {"Tanh": 1, "Mul": 1}


def test_options_as_people_type_them():
    dispatch(["optimize", "m.onnx", "-o", "a.onnx", "--outputs", "b,y", "--input-shape", "x=3,2"])
    dispatch(["optimize", "m.onnx", "-o", "b.onnx", "--outputs", " b:0, y,", "--input-shape", "x:0 = [3, 2]"])
    assert Path("a.onnx").read_bytes() == Path("b.onnx").read_bytes()
    assert [onnx.helper.printable_type(value.type) for value in onnx.load("a.onnx").graph.output] == ["FLOAT, 3x2"] * 2


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("optimize absent.onnx -o out.onnx", 1, "absent.onnx: No such file"),
        ("optimize m.onnx -o out.mlmodel", 1, "cannot tell a format"),
        ("optimize m.onnx -o out.onnx --outputs yy", 1, "did you mean 'y'"),
        ("optimize m.onnx -o out.onnx --skip fold_afine", 1, "did you mean 'fold_affine'"),
        ("optimize m.onnx -o out.onnx --input-shape x=1,2,3", 1, "cannot take 3 sizes"),
        ("optimize m.onnx -o m.onnx/out.onnx", 1, "cannot write"),
        ("optimize m.onnx", 2, "-o"),
        ("run m.onnx --feed x=[1,2,3]", 1, "float32[n,2]"),
        ("run m.onnx", 1, "'x' needs a value"),
        ("run m.onnx --feed m.onnx", 1, "not a .npz"),
    ],
)
def test_refusals(capsys, arguments, status, message):
    assert dispatch(arguments.split()) == status
    assert message in capsys.readouterr().err
    assert os.listdir() == ["m.onnx"]


def test_a_misspelled_command(capsys):
    with pytest.raises(SystemExit):
        dispatch(["optimise"])
    assert "did you mean 'optimize'" in capsys.readouterr().err


def test_run():
    np.savez("in.npz", x=random(3, 2))
    assert dispatch(["run", "m.onnx", "--feed", "in.npz", "-o", "out.npz"]) == 0
    assert_same([np.load("out.npz")["y"]], run(onnx.load("m.onnx"), {"x": random(3, 2)}))


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(capsys, command):
    assert dispatch([command, "--help"]) == 0
    assert f"  gir {command}" in capsys.readouterr().out.partition("\nexample")[2]


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], {"numpy"}),
        (["optimize", "--help"], {"numpy"}),
        (["optimize", "m.onnx", "-o", "out.onnx"], {"onnx", "networkx", "ml_dtypes", "gir.dialects.tf", "tensorflow"}),
    ],
)
def test_start_up_imports_nothing_heavy(arguments, unwanted):
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "gir", *arguments], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "argparse" in imported
    assert not imported & unwanted


@pytest.mark.parametrize(
    ("file", "text", "words"),
    [
        ("passes/bad.py", "from gir.importers import onnx", "passes may not import gir.importers"),
        ("gir/ops/bad.py", "from gir.rewrite.edit import Edit", "gir.ops may not import gir.rewrite"),
        ("gir/io/bad.py", "import_module('gir.api.optimize')", "gir may not import gir.api"),
    ],
)
def test_the_check_of_import_direction_can_fail(tmp_path, file, text, words):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(text)
    script = Path(__file__).parents[2] / "scripts" / "check_imports.py"
    done = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True)
    assert done.returncode == 1 and words in done.stderr


@pytest.mark.parametrize(
    ("back", "is_cycle"),
    [
        ("from gir.ops import first", True),
        ("def late():\n    from gir.ops.first import First", True),
        ("from gir.ops import First", True),
        ("if TYPE_CHECKING:\n    from gir.ops.first import First", False),
    ],
)
def test_a_cycle_among_the_operators_is_found(tmp_path, back, is_cycle):
    (folder := tmp_path / "gir" / "ops").mkdir(parents=True)
    for name, text in {"__init__": "", "first": "from gir.ops.second import Second", "second": back}.items():
        (folder / f"{name}.py").write_text(text)
    script = Path(__file__).parents[2] / "scripts" / "check_imports.py"
    done = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True)
    assert done.returncode == is_cycle and ("a cycle of imports" in done.stderr) == is_cycle


def test_a_dialect_brings_the_decompositions_that_lie_apart_from_their_operators():
    script = "import gir.dialects.base; from gir.ops.shapes import Flatten; assert 'decompose' in vars(Flatten)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_package_is_listed_for_the_wheel():
    root = Path(__file__).parents[2]
    settings = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = [
        ".".join([package, *file.parent.relative_to(root / folder).parts])
        for package, folder in settings["package-dir"].items()
        for file in (root / folder).rglob("__init__.py")
    ]
    assert sorted(found) == sorted(settings["packages"])
