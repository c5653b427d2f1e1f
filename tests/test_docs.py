"""Every command and snippet in the docs runs, and so does every example."""

import pydoc
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from referees import random, tensorflow

import gir

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(?:<!-- file: (\S+) -->\n)?```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMANDS = ("gir", "transform_graph", "summarize_graph", "compare_graphs", "freeze_graph")


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """The small models that the docs take for granted."""
    folder, tf = tmp_path_factory.mktemp("samples"), tensorflow()
    subprocess.run(
        [sys.executable, "-c", f"import gir, quickstart; gir.save(quickstart.build(), {str(folder / 'model.onnx')!r})"],
        cwd=ROOT / "examples",
        check=True,
    )
    np.save(folder / "image.npy", random(1, 3, 32, 32))
    (folder / "samples").mkdir()
    np.savez(folder / "samples" / "images.npz", image=random(16, 3, 32, 32))
    with tf.Graph().as_default() as graph, tf.Session() as session:
        x = image = tf.placeholder(tf.float32, [None, 32, 32, 3], "image")
        for layer, (before, after) in enumerate([(3, 8), (8, 16)], 1):
            x = tf.nn.conv2d(x, tf.Variable(random(3, 3, before, after)), 2, "SAME", name=f"conv{layer}")
            statistics = [tf.Variable(np.abs(random(after, seed=seed)) + 1) for seed in range(4)]
            x = tf.nn.relu(tf.nn.fused_batch_norm(x, *statistics, is_training=False)[0], name=f"relu{layer}")
        logits = tf.add(tf.reduce_mean(x, [1, 2]) @ tf.Variable(random(16, 10)), tf.Variable(random(10)), "logits")
        session.run(tf.global_variables_initializer())
        frozen = tf.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), ["logits"])
        (folder / "frozen.pb").write_bytes(frozen.SerializeToString())
        tf.train.Saver(save_relative_paths=True).save(session, str(folder / "checkpoint" / "model.ckpt"))
        tf.saved_model.simple_save(session, str(folder / "saved_model"), {"image": image}, {"logits": logits})
    return folder


def succeed(command, folder, **options):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, **options)
    is_comparison = command[1:2] == ["diff"] or command[0].endswith("compare_graphs")
    assert done.returncode in ((0, 1) if is_comparison else (0,)) and "Traceback" not in done.stderr, (
        f"{command}\n{done.stdout}{done.stderr}"
    )


@pytest.mark.parametrize("page", [page for page in PAGES if "```" in page.read_text()], ids=lambda page: page.name)
def test_the_page_runs(page, samples, tmp_path):
    shutil.copytree(samples, tmp_path, dirs_exist_ok=True)
    snippets = []
    for file, language, text in BLOCK.findall(page.read_text()):
        if file:
            (tmp_path / file).write_text(text)
        elif language == "python":
            snippets.append(text)
        elif language == "sh":
            for line in re.findall(r"(?:'[^']*'|\\\n|[^\n])+", text):
                program, *words = shlex.split(line.replace("\\\n", " "), comments=True) or [""]
                if program in COMMANDS:
                    succeed([str(Path(sys.executable).with_name(program)), *words], tmp_path)
    succeed([sys.executable, "-"], tmp_path, input="\n".join(snippets))


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda script: script.name)
def test_the_example_runs(script, tmp_path):
    succeed([sys.executable, str(script)], tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_public_names_exist_and_are_typed():
    typed = re.findall(r" as (\w+)", (ROOT / "gir" / "__init__.pyi").read_text())
    assert sorted(typed) == gir.__all__
    assert [name for name in gir.__all__ if not getattr(gir, name).__doc__] == []


def test_the_reference_is_current():
    script = ROOT / "scripts" / "generate_reference.py"
    written = subprocess.run([sys.executable, script, "-"], capture_output=True, text=True, check=True).stdout
    assert written == (ROOT / "docs" / "reference.md").read_text(), f"run {script}"


def test_help_shows_the_operators_and_their_parameters():
    assert {"Conv", "Mul"} <= {*dir(gir.ops)} and gir.ops.__all__ == dir(gir.ops)
    assert "groups=1" in pydoc.render_doc(gir.ops.Conv, renderer=pydoc.plaintext)
    assert not re.search(r"^\| `gir\.(\w+)` \| \1\(", (ROOT / "docs" / "reference.md").read_text(), re.M)
