"""Writing a model never costs the user a file."""

import json
import os
import random as stdlib_random
import re
import shutil
import signal
import socket
import stat
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
from referees import onnx_model, random
from stored import (
    X,
    assert_serves,
    changed,
    save_meta_graph,
    save_module,
    save_onnx,
    save_saved_model,
    snapshot,
)
from training import command

import gir
from gir.exporters.writer import filling, room, staging

HERE = Path()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mask = os.umask(0o022)
    yield
    os.umask(mask)


def refused(capsys, words, *arguments):
    before = snapshot(HERE)
    assert command(*arguments) == 1
    assert words in capsys.readouterr().err
    assert snapshot(HERE) == before


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def as_blobs(folder):
    """Turn its files into links, as the Hugging Face cache has them."""
    Path("blobs").mkdir()
    for number, path in enumerate([path for path in folder.rglob("*") if path.is_file()]):
        path.symlink_to(path.rename(f"blobs/{number}").absolute())


# SavedModels


def test_a_saved_model_replaces_only_the_parts_of_the_one_that_is_there():
    Path("vocabulary.txt").write_text("old")
    save_saved_model(Path("old"), seed=1, asset="vocabulary.txt")
    shutil.copytree("old", ".", dirs_exist_ok=True)
    save_meta_graph(Path("model.ckpt.meta"))
    for name in ("train.py", "assets/logo.png", "variables/notes.txt"):
        Path(name).write_text("mine")
    before = snapshot(HERE)
    assert command("optimize", "model.ckpt.meta", "--checkpoint", "model.ckpt", "--outputs", "y", "-o", ".") == 0
    assert changed(before, snapshot(HERE)) - {"fingerprint.pb"} == {
        *("saved_model.pb", "assets/vocabulary.txt"),
        *("variables/variables.index", "variables/variables.data-00000-of-00001"),
    }
    assert_serves(HERE)


def test_a_saved_model_does_not_remove_the_checkpoint_that_the_job_reads():
    save_saved_model(Path("m"))
    save_meta_graph(Path("graph.meta"))
    before = snapshot(Path("m/variables"))
    assert command("optimize", "graph.meta", "--checkpoint", "m/variables/variables", "--outputs", "y", "-o", "m") == 0
    assert snapshot(Path("m/variables")) == before


def test_a_graph_def_does_not_replace_a_saved_models_file(capsys):
    save_saved_model(Path("m"))
    save_saved_model(Path("other"))
    assert command("convert", "m", "-o", "text", "--format", "saved_model_text") == 0
    Path("link.pb").symlink_to("other/saved_model.pb")
    in_its_place = ("m/saved_model.pb", "other/saved_model.pb", "link.pb", "absent/../other/saved_model.pb")
    for target in (*in_its_place, "text/saved_model.pb", "other/saved_model.pbtxt"):
        refused(capsys, "part of a SavedModel", "optimize", "m", "-o", target)


def test_a_folder_in_use_takes_no_saved_model(capsys):
    save_saved_model(Path("m"))
    assert command("optimize", "m", "-o", "frozen/saved_model.pb") == 0
    for target in ("frozen", "absent/../frozen"):
        refused(capsys, "is not a SavedModel", "convert", "m", "-o", target)
    Path("frozen/saved_model.pb").rename("frozen/.gitkeep")
    assert command("convert", "m", "-o", "frozen") == 0
    assert Path("frozen/.gitkeep").exists()
    assert_serves(Path("frozen"))


def test_a_saved_model_of_links_is_saved_over_itself():
    as_blobs(save_saved_model(Path("m")))
    before = snapshot(Path("blobs"))
    assert command("convert", "m", "-o", "m") == command("convert", "m", "-o", "copy") == 0
    assert snapshot(Path("blobs")) == before
    assert_serves(Path("copy"))


def test_copying_again_does_not_miss_the_licence(capsys):
    (save_saved_model(Path("m")) / "LICENSE").write_text("free")
    assert command("convert", "m", "-o", "out") == command("convert", "m", "-o", "out") == 0
    assert "not copied" not in capsys.readouterr().err


def test_a_copy_of_a_saved_model_without_a_saver_has_its_weights():
    save_module(Path("m"), experimental_skip_saver=True)
    assert command("convert", "m", "-o", "copy") == 0
    assert snapshot(Path("copy")) == snapshot(Path("m"))


@pytest.mark.parametrize("job", ["convert", "optimize"])
def test_only_the_parts_of_a_saved_model_are_carried(capsys, job):
    save_saved_model(Path("m"))
    Path("m/assets.extra").mkdir()
    Path("m/.git").mkdir()
    for name in (".env", "assets.extra/warmup", "LICENSE", "key.pem", ".git/config"):
        Path("m", name).write_text(name)
    os.chmod("m/key.pem", 0o600)
    Path("m/logs").symlink_to(Path.cwd())
    assert command("summarize", "m") == 0
    assert command(job, "m", "-o", "out") == 0
    beside = {"LICENSE"} if job == "convert" else set()
    assert set(os.listdir("out")) - {"fingerprint.pb"} == {"saved_model.pb", "variables", "assets.extra", *beside}
    assert Path("out/assets.extra/warmup").read_text() == "assets.extra/warmup"
    assert re.search(r"not copied.*'\.env', '\.git'.*'key\.pem', 'logs'", capsys.readouterr().err)


def test_a_report_may_lie_in_the_new_saved_model():
    save_saved_model(Path("m"))
    assert command("optimize", "m", "-o", "out", "--report", "out/report.html") == 0
    assert Path("out/report.html").is_file()
    assert_serves(Path("out"))


# ONNX data files


@pytest.mark.parametrize("job", ["optimize", "convert"])
def test_a_result_owns_its_weights(job):
    save_onnx(Path("m.onnx"))
    assert command(job, "m.onnx", "-o", "v1.onnx") == 0
    save_onnx(Path("m.onnx"), seed=1)
    assert sorted(os.listdir()) == ["m.onnx", "m.onnx.data", "v1.onnx", "v1.onnx.data"]
    assert_serves(Path("v1.onnx"))


def test_writing_one_name_again_piles_nothing_up():
    for seed in range(3):
        assert command("optimize", save_onnx(Path("in/m.onnx"), seed), "-o", "out/v.onnx") == 0
        assert sorted(os.listdir("out")) == ["v.onnx", "v.onnx.data"]
        assert_serves(Path("out/v.onnx"), seed)
    onnx.save(onnx.load("in/m.onnx"), "inline.onnx")
    assert command("optimize", "inline.onnx", "-o", "out/v.onnx") == 0
    assert os.listdir("out") == ["v.onnx"]


def test_a_backup_keeps_the_data_file_that_it_shares(capsys):
    shutil.copy(save_onnx(Path("m.onnx")), "m.onnx.bak.onnx")
    for seed in (1, 2):
        assert command("optimize", save_onnx(Path("in/m.onnx"), seed), "-o", "m.onnx") == 0
        assert "the weights are in m.onnx.data.1" in capsys.readouterr().err
        assert_serves(Path("m.onnx"), seed)
    assert_serves(Path("m.onnx.bak.onnx"))
    assert len(os.listdir()) == 5


def test_a_renamed_input_keeps_its_data_file():
    save_onnx(Path("m.onnx")).rename("original")
    before = snapshot(HERE)
    assert command("optimize", "original", "-o", "m.onnx", "--dtype", "float16") == 0
    assert changed(before, snapshot(HERE)) == {"m.onnx", "m.onnx.data.1"}


def test_jobs_at_once_keep_their_own_weights(monkeypatch):
    """Each has planned before either writes."""
    barrier, fill = threading.Barrier(2), staging.fill
    monkeypatch.setattr(staging, "fill", lambda *arguments: (barrier.wait(10), fill(*arguments)))
    models = [gir.load(save_onnx(Path(f"in{seed}/model.onnx"), seed)) for seed in range(2)]
    jobs = [threading.Thread(target=gir.save, args=(model, f"out/{n}.onnx")) for n, model in enumerate(models)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    for seed in range(2):
        assert_serves(Path(f"out/{seed}.onnx"), seed)


def test_a_linked_output_works_by_either_name():
    save_onnx(Path("store/real.onnx"), seed=1)
    Path("latest.onnx").symlink_to("store/real.onnx")
    for seed in (2, 3):
        assert command("optimize", save_onnx(Path("in/m.onnx"), seed), "-o", "latest.onnx") == 0
        assert Path("latest.onnx").is_symlink() and sorted(os.listdir("store")) == ["real.onnx", "real.onnx.data"]
        assert_serves(Path("latest.onnx"), seed)
        assert_serves(Path("store/real.onnx"), seed)


@pytest.mark.parametrize("job", ["optimize", "convert"])
@pytest.mark.parametrize("location", ["m.onnx.data", "m.onnx_data"])
def test_a_blob_that_other_snapshots_share_is_not_written_through(job, location):
    as_blobs(save_onnx(Path("first/m.onnx"), location=location).parent)
    shutil.copytree("first", "second", symlinks=True)
    before = snapshot(HERE)
    assert command(job, "first/m.onnx", "-o", "first/m.onnx") == 0
    assert all(name.startswith("first/m.onnx") for name in changed(before, snapshot(HERE)))
    assert command("summarize", "first/m.onnx") == 0
    assert_serves(Path("first/m.onnx"))


def test_a_file_for_each_weight_under_a_limit_on_descriptors():
    count = 1200
    text = "\n".join(f"t{n + 1} = Add(t{n}, w{n})" for n in range(count))
    arrays = {f"w{n}": random(1024, seed=n) for n in range(count)}
    message = onnx_model(f"g (float[1024] t0) => (float[1024] t{count}) {{ {text} }}", **arrays)
    onnx.save(message, "inline.onnx")
    Path("in").mkdir()
    onnx.save(message, "in/m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    script = f"""
import resource, numpy as np, gir
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
gir.save(gir.load("in/m.onnx"), "copy/m.onnx")
gir.save(gir.load("in/m.onnx"), "in/packed.onnx")
names = "inline.onnx", "copy/m.onnx", "in/packed.onnx"
np.save("sums.npy", [gir.run(gir.load(name), {{"t0": np.zeros(1024, "f")}})["t{count}"] for name in names])
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    np.testing.assert_allclose(np.load("sums.npy"), [sum(arrays.values())] * 3, atol=1e-3)
    assert all(path.read_bytes() == Path("in", path.name).read_bytes() for path in Path("copy").iterdir())


def test_the_size_row_counts_data_files(capsys):
    assert command("optimize", save_onnx(Path("m.onnx")), "-o", "v.onnx", "--json") == 0
    report = json.loads(capsys.readouterr().out)
    for key, name in (("bytes_before", "m.onnx"), ("bytes_after", "v.onnx")):
        assert report[key] == os.path.getsize(name) + os.path.getsize(f"{name}.data")


# Metagraphs


def test_another_metagraphs_checkpoint_is_left_alone(capsys):
    save_meta_graph(Path("best.meta"), seed=1)
    save_meta_graph(Path("m.meta"))
    refused(capsys, "is there already", "convert", "m", "-o", "best.meta.pbtxt")
    assert command("convert", "best", "-o", "best.meta.pbtxt") == 0
    assert_serves(Path("best.meta.pbtxt"), seed=1)
    refused(capsys, "is there already", "convert", "m", "-o", "best.meta")


def test_a_metagraph_replaces_its_own_checkpoint_with_every_shard():
    save_meta_graph(Path("best.meta"), seed=1)
    Path("best.data-00001-of-00002").write_text("stale")
    assert command("convert", save_meta_graph(Path("in/m.meta")).with_suffix(""), "-o", "best.meta") == 0
    assert sorted(os.listdir()) == ["best.data-00000-of-00001", "best.index", "best.meta", "in"]
    assert_serves(Path("best.meta"))


@pytest.mark.parametrize("replacing", [False, True])
def test_a_file_that_only_has_the_name_of_a_v1_checkpoint_stays(replacing):
    if replacing:
        save_meta_graph(Path("best.meta"), seed=1)
    Path("best").write_text("mine")
    assert command("convert", save_meta_graph(Path("in/m.meta")).with_suffix(""), "-o", "best.meta") == 0
    assert Path("best").read_text() == "mine"
    assert_serves(Path("best.meta"))


def test_a_v1_checkpoint_goes_with_its_metagraph():
    save_meta_graph(Path("best.meta"), seed=1, write_version=1)
    assert command("convert", save_meta_graph(Path("in/m.meta")).with_suffix(""), "-o", "best.meta") == 0
    assert not Path("best").exists()
    assert_serves(Path("best.meta"))


def test_a_metagraph_that_brings_no_values_leaves_the_checkpoint(capsys):
    save_meta_graph(Path("m.meta"), seed=1)
    save_meta_graph(Path("other.meta"))
    before = snapshot(HERE)
    assert command("optimize", "m.meta", "--checkpoint", "other", "--outputs", "y", "-o", "m.meta") == 0
    assert_serves(Path("m.meta"))
    assert command("convert", "other.meta", "-o", "m.meta") == 0
    assert "does not come from this model" in capsys.readouterr().err
    assert changed(before, snapshot(HERE)) <= {"m.meta"}


@pytest.mark.parametrize("meanwhile", ["chdir", "delete"])
def test_a_metagraph_is_saved_with_its_checkpoint_wherever_the_source_is_by_then(monkeypatch, meanwhile):
    model = gir.load(save_meta_graph(Path("m.meta")).with_suffix(""))
    if meanwhile == "chdir":
        os.mkdir("elsewhere")
        monkeypatch.chdir("elsewhere")
    else:
        for name in os.listdir():
            os.remove(name)
    gir.save(model, "m.meta")
    assert_serves(Path("m.meta"))


# Other outputs


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("optimize m.onnx -o v.onnx --report m.onnx", "this job reads"),
        ("optimize m.onnx -o m.onnx --report m.onnx.data", "two outputs"),
        ("optimize m.onnx -o v.onnx --report v.onnx", "two outputs"),
        ("optimize m.onnx -o v.onnx --report v.onnx.data", "two outputs"),
        ("optimize m.onnx -o m.onnx.data --format onnx", "this job reads"),
        ("convert m.onnx -o m.onnx.data --format graphdef", "this job reads"),
        ("optimize m.onnx -o v.onnx --device d.toml --report d.toml", "this job reads"),
        ("optimize m.onnx -o v.onnx --report m.onnx/r.html", "cannot write"),
        ("draw m.onnx -o m.onnx --format dot", "this job reads"),
        ("draw m.onnx -o link --format dot", "this job reads"),
        ("run m.onnx --feed x.npz -o x.npz", "this job reads"),
        ("run m.onnx --feed x.npz -o m.onnx.data", "this job reads"),
        ("partition m.onnx --min-size 1 --segments . -o manifest.json --format onnx", "two outputs"),
    ],
)
def test_no_output_replaces_an_input_or_another_output(capsys, arguments, words):
    save_onnx(Path("m.onnx"))
    np.savez("x.npz", x=X)
    Path("d.toml").write_text('extends = "cpu"')
    Path("link").symlink_to("m.onnx")
    refused(capsys, words, *arguments.split())


def test_the_library_protects_what_a_model_came_from():
    model = gir.load(save_onnx(Path("m.onnx")))
    before = snapshot(HERE)
    with pytest.raises(gir.GirError, match="this job reads"):
        gir.write_report("m.onnx", gir.optimize(model.copy()), model, model)
    with pytest.raises(gir.GirError, match="this job reads"):
        gir.save(gir.convert(model, "graphdef"), "m.onnx.data", "graphdef")
    assert snapshot(HERE) == before


def test_a_new_file_is_not_taken_for_a_source_that_was_removed():
    """The file system may give it the same number, as a rewrite in place does for certain."""
    gir.save(gir.load(save_saved_model(Path("m"))), "source.pbtxt")
    model = gir.load("source.pbtxt")
    Path("source.pbtxt").rename("out.pb").write_text("another file")
    gir.save(model, "out.pb")
    assert_serves(Path("out.pb"))


def test_a_plugin_leaves_no_cache(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    Path("plugin.py").write_text("import dataclasses\n@dataclasses.dataclass\nclass Setting:\n    name: 'str'")
    assert command("passes", "--plugin", "plugin.py") == 0
    assert os.listdir() == ["plugin.py"]


def test_segments_replace_only_an_earlier_partition(capsys):
    save_onnx(Path("m.onnx"))
    cut = ["partition", "m.onnx", "--min-size", "1", "--segments", "parts"]
    assert command(*cut) == 0
    (segment,) = (entry["file"] for entry in json.loads(Path("parts/manifest.json").read_text())["segments"])
    assert_serves(Path("parts", segment))
    Path("parts/mine.onnx").write_text("mine")
    assert command(*cut, "--deny", "MatMul,Tanh") == 0
    assert sorted(os.listdir("parts")) == ["manifest.json", "mine.onnx"]
    Path("parts", segment).write_text("mine")
    refused(capsys, "no manifest lists it", *cut)
    Path("parts/manifest.json").write_text('{"name": "a web app"}')
    refused(capsys, "not a partition's", *cut)


def test_a_pipe_gets_the_whole_model_and_stays_a_pipe(capsys):
    os.mkfifo("pipe.onnx")
    received = []
    reader = threading.Thread(target=lambda: received.append(Path("pipe.onnx").read_bytes()), daemon=True)
    reader.start()
    assert command("optimize", save_onnx(Path("m.onnx")), "-o", "pipe.onnx") == 0
    reader.join()
    Path("received.onnx").write_bytes(received[0])
    assert Path("pipe.onnx").is_fifo()
    assert_serves(Path("received.onnx"))
    save_meta_graph(Path("g.meta"))
    refused(capsys, "needs more files", "convert", "g", "-o", "pipe.onnx", "--format", "metagraph")
    refused(capsys, "not a SavedModel", "convert", "g", "-o", "pipe.onnx", "--format", "saved_model")


def test_standard_output_gets_the_model_alone():
    save_onnx(Path("m.onnx"))
    with open("out.onnx", "wb") as out:
        arguments = ["optimize", "m.onnx", "-o", "/dev/stdout", "--format", "onnx"]
        done = subprocess.run([sys.executable, "-m", "gir", *arguments], stdout=out, stderr=subprocess.PIPE)
    assert done.returncode == 0 and b"operators" in done.stderr
    assert_serves(Path("out.onnx"))


def test_standard_output_may_be_a_socket_or_a_file_that_the_shell_goes_on_with():
    line = f"{sys.executable} -m gir draw {save_onnx(Path('m.onnx'))} --format dot -o /dev/stdout; echo end"
    subprocess.run(f"({line}) > out.dot", shell=True)
    text = Path("out.dot").read_text()
    assert text.startswith("digraph") and text.endswith("end\n")
    ours, theirs = socket.socketpair()
    with ours, ours.makefile() as received:
        with theirs:
            subprocess.run(line, shell=True, stdout=theirs)
        assert received.read() == text


def test_a_report_that_is_thrown_away_with_the_model_stays_so():
    line = f"{sys.executable} -m gir optimize {save_onnx(Path('m.onnx'))} --format onnx -o /dev/null > /dev/null"
    assert subprocess.run(line, shell=True, check=True, stderr=subprocess.PIPE).stderr == b""


# Modes


def test_a_private_saved_model_stays_private():
    save_saved_model(Path("m"))
    for path in (Path("m"), *Path("m").rglob("*")):
        path.chmod(0o700 if path.is_dir() else 0o600)
    assert command("convert", "m", "-o", "copy") == command("optimize", "m", "-o", "m", "--force") == 0
    for path in HERE.rglob("*"):
        assert mode(path) == (0o700 if path.is_dir() else 0o600), path


def test_a_new_data_file_is_as_private_as_its_model():
    save_onnx(Path("m.onnx"), location="weights.bin").chmod(0o640)
    Path("weights.bin").chmod(0o644)
    assert command("optimize", "m.onnx", "-o", "m.onnx") == command("optimize", "m.onnx", "-o", "new.onnx") == 0
    assert [mode(name) for name in ("m.onnx", "m.onnx.data", "new.onnx", "new.onnx.data")] == [0o640] * 4


# Faults


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("target", ["m.onnx", "new/v.onnx", "saved"])
def test_a_signal_leaves_nothing_behind(number, target):
    save_onnx(Path("m.onnx"))
    before = snapshot(HERE)
    script = f"""
import os, signal, gir
from gir.exporters.writer import filling
signal.signal({number}, signal.SIG_DFL)
filling._write_leaf = lambda *_: os.kill(os.getpid(), {number})
gir.optimize(model := gir.load("m.onnx"), dtype="float16")
gir.save(model, {target!r})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -number
    assert snapshot(HERE) == before


def test_a_signal_stops_a_process_that_it_cannot_end():
    """As it cannot end the first one in a container."""
    save_onnx(Path("m.onnx"))
    before = snapshot(HERE)
    script = """
import os, signal
from gir.cli.main import main
from gir.exporters.writer import filling
signal.raise_signal = lambda number: None
filling._write_leaf = lambda *_: os.kill(os.getpid(), signal.SIGTERM)
main()
"""
    done = subprocess.run([sys.executable, "-c", script, "optimize", "m.onnx", "-o", "v.onnx"], capture_output=True)
    assert (done.returncode, done.stderr) == (128 + signal.SIGTERM, b"")
    assert snapshot(HERE) == before


@pytest.mark.parametrize("target", ["v.onnx", "old.pb", "new/v.pb", "saved"])
def test_a_report_that_cannot_take_its_name_leaves_no_model(capsys, target):
    save_onnx(Path("m.onnx"))
    Path("old.pb").write_text("old")
    refused(capsys, "name too long", "optimize", "m.onnx", "-o", target, "--report", "r" * 300)
    refused(capsys, "cannot write", "optimize", "m.onnx", "-o", "out/v.pb", "--report", "out")


@pytest.mark.parametrize("failing", range(4))
def test_a_rename_that_fails_is_undone(monkeypatch, failing):
    save_onnx(Path("out/v.onnx"), seed=1)
    gir.optimize(model := gir.load(save_onnx(Path("m.onnx"))))
    before, calls, replace = snapshot(HERE), iter(range(100)), os.replace

    def sometimes(source, target):
        if next(calls) == failing:
            raise OSError(5, "Input/output error")
        replace(source, target)
        if os.path.exists("out/v.onnx"):  # Whenever there is a model, it has its own weights.
            assert_serves(Path("out/v.onnx"), seed=1)

    monkeypatch.setattr(os, "replace", sometimes)
    with pytest.raises(gir.GirError, match="Input/output error"):
        gir.save(model, "out/v.onnx")
    assert snapshot(HERE) == before


def test_a_failing_report_leaves_no_model(monkeypatch):
    save_onnx(Path("m.onnx"))
    before, write = snapshot(HERE), filling._write_leaf

    def disk_full(output, offset, leaf):
        if isinstance(leaf, bytes) and b"<html" in leaf:
            raise OSError(28, "No space left on device")
        write(output, offset, leaf)

    monkeypatch.setattr(filling, "_write_leaf", disk_full)
    assert command("optimize", "m.onnx", "-o", "v.onnx", "--report", "r.html") == 1
    assert snapshot(HERE) == before


# Whatever lies at and around the output

SAVERS = {".onnx": save_onnx, ".meta": save_meta_graph, "": save_saved_model}
OWN_PARTS = {
    ".onnx": r"out\.onnx(\.data(\.\d+)?)?",
    ".pb": r"out\.pb",
    ".meta": r"out\.(meta|index|data-\d+-of-\d+)",
    ".meta.pbtxt": r"out\.(meta\.pbtxt|index|data-\d+-of-\d+)",
    "": r"out(/(saved_model\.pb|fingerprint\.pb|variables(/variables\..*)?))?",
}
STRAYS = """out.onnx.data out.onnx.data.1 in.onnx.data out.index out.data-00000-of-00001 out.txt checkpoint .env
    out/train.py out/assets/logo.png out/variables/notes.txt out/assets.extra/warmup out/.git/config""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """Under each stem, a model in each format."""
    root = tmp_path_factory.mktemp("originals")
    for seed, stem in enumerate(("in", "out")):
        for suffix, save in SAVERS.items():
            save(root / f"{stem}{suffix}.d" / f"{stem}{suffix}", seed)
    return root


@pytest.mark.parametrize("seed", range(150))
def test_nothing_changes_but_the_output_and_its_own_parts(originals, seed):
    rng = stdlib_random.Random(seed)
    source_suffix, suffix = rng.choice([*SAVERS]), rng.choice([*OWN_PARTS])
    source_folder, around = Path(rng.choice(["work", "source"])), Path("work")
    shutil.copytree(originals / f"in{source_suffix}.d", source_folder)
    neighbours = {}  # Other models, with the seeds of their weights.
    for old in rng.sample([*SAVERS], rng.randint(0, 3)):
        shutil.copytree(originals / f"out{old}.d", around, dirs_exist_ok=True)
        neighbours[around / f"out{old}"] = 1
        if old == ".onnx" and rng.random() < 0.5:
            (shutil.copy if rng.random() < 0.5 else os.rename)(around / "out.onnx", around / "backup.onnx")
            neighbours[around / "backup.onnx"] = 1
    strays = [around / name for name in rng.sample(STRAYS, rng.randint(0, 4)) if not (around / name).exists()]
    for stray in strays:
        stray.parent.mkdir(parents=True, exist_ok=True)
        stray.write_text("mine")
    source, output = source_folder / f"in{source_suffix}", around / f"out{suffix}"
    more = ["--checkpoint", source_folder / "in"] * (source_suffix == ".meta")
    job = rng.choice(["convert", "optimize"])
    more += ["--outputs", "y"] * (source_suffix == ".meta" and (job == "optimize" or suffix in (".onnx", ".pb", "")))

    before = snapshot(HERE)
    status = command(job, source, "-o", output, *more)
    touched = changed(before, snapshot(HERE))

    if status:
        assert status == 1 and not touched
        assert suffix in ("", ".meta", ".meta.pbtxt"), "these always have a name that is free"
        return
    is_copy = job == "convert" and source_suffix == suffix == ".onnx"
    kept_name = {"work/in.onnx.data"} - before.keys() if is_copy else set()
    assert all(re.fullmatch(f"work(/{OWN_PARTS[suffix]})?", name) for name in touched - kept_name), touched
    assert not touched & {stray.as_posix() for stray in strays}
    assert_serves(output)
    for other, its_seed in neighbours.items():
        if other != output and other.exists():
            assert_serves(other, its_seed)


@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_a_large_output_fills_the_room_that_was_made_for_it(mode, monkeypatch, capsys):
    taken, claim = [], room.claim
    monkeypatch.setattr(room, "_SMALLEST", 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 1})
    monkeypatch.setattr(room, "claim", lambda *arguments: taken.append(claim(*arguments)) or taken[-1])
    text = "model onnx 18 graph(x: float32[999]) { y = Mul(Identity(x), Neg(float32[999] 2)) return y }"
    gir.save(model := gir.parse(text), source := Path("m.onnx"))
    source.chmod(mode)
    refused(capsys, "nothing", "optimize", "m.onnx", "-o", "out.onnx", "--outputs", "nothing")
    assert command("optimize", "m.onnx", "-o", "out.onnx") == 0
    gir.optimize(model)
    assert taken[-1] and stat.S_IMODE(os.stat("out.onnx").st_mode) == mode
    assert Path("out.onnx").read_bytes() == gir.to_bytes(model) and sorted(os.listdir()) == ["m.onnx", "out.onnx"]
