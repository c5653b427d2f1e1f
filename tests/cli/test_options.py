"""Every option of every command takes effect or is refused.

Each option of a command's own parser is added to each of that command's jobs, on a model that gives every option
something to do. An option that has no entry in `VALUES` fails, so a new one cannot be forgotten.
"""

import os
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import training
from referees import random, tensorflow
from stored import snapshot

import gir
from gir.api.optimize import Job
from gir.cli.main import COMMANDS, dispatch, parser_for

PLUGIN = "print('the plugin was loaded')"
VALUES = {
    "--tags": "other",
    "--signature": "second",
    "--checkpoint": "retrained",
    "--plugin": "plugin.py",
    "--inputs": "features",
    "--outputs": "features",
    "--input-shape": "x=3,4,4,2",
    "--set": "gain=2",
    "--size": "batch=3",
    "--rename": "x=image",
    "--input-type": "x=float64",
    "--output-type": "y=float64",
    "--metadata": "author=me",
    "--initial-state": "first.npz",
    "--opset": "19",
    "--skip": "simplify,remove_passthrough",
    "--dtype": "float16",
    "--device": "v100",
    "--layout": "nchw",
    "--passes": "prune",
    "--inputs-as": "nchw",
    "--outputs-as": "nchw",
    "--rewriter-config": "'optimizers: \"pruning\"'",
    "--output": "named.pb",
    "--format": "graphdef_text",
    "--report": "report.html",
    "--feed": "gain=2",
    "--data": "x.npz",
    "--max-error": "1e-9",
    "--keep": "body",
    "--weights": "int4",
    "--samples": "1",
    "--seed": "5",
    "--tolerance": "0.5",
    "--depth": "2",
    "--segments": "parts",
    "--deny": "Relu",
    "--min-size": "50",
    "--max-segments": "1",
    "--around": "features",
    "--radius": "1",
    "--color": "cost",
    "--annotations": "absent.json",
    "--by": "stage",
    "--graph": "absent",
    "--input": "m",
    "--fetch": "features",
    "--rewriter_config": "''",
    "--input-graph": "frozen.pb",
    "--input-meta-graph": "retrained.meta",
    "--input-saved-model-dir": "absent",
    "--saved-model-tags": "other",
    "--input-saver": "saver.pbtxt",
    "--output-graph": "named.pb",
    "--output-node-names": "features",
    "--initializer-nodes": "w/Assign",
    "--variable-names-denylist": "w",
    "--variable-names-whitelist": "w",
    "--in_graph": "frozen.pb",
    "--out_graph": "named.pb",
    "--transforms": "prune",
    "--connect": "gain=gain",
    ("convert", "--skip"): "simplify,layout",  # The solver alone removes the transposes of a translated model.
    ("partition", "--set"): "gain=1",
    ("draw", "--depth"): "1",
    ("draw", "--format"): "json",
    ("draw", "--output"): "named.dot",
}
JOBS = {
    "optimize": [
        "m -o out",
        "m -o out.onnx",
        "m -o out.pb --passes 'freeze remove_passthrough neutral_operands'",
        "m -o out --verify",
    ],
    "convert": ["m -o out", "m -o out.pb", "m -o out.onnx", "m.onnx -o out.onnx", "m.onnx -o out"],
    "quantize": ["m -o out.onnx --data x.npz --json", "m -o out --dtype bfloat16 --max-error 9 --data x.npz"],
    "compose": ["m m.onnx -o out.onnx --connect y=x"],
    "freeze": ["m -o out.pb", "--input_saved_model_dir=m --output_graph=out.pb"],
    "transform": ["--in_graph=m --out_graph=out.pb --transforms='freeze fold_constants'"],
    "summarize": ["m", "m --json"],
    "cost": ["m", "m --rewriter_config ''"],
    "draw": ["m", "m --format graphml", "m --around y --radius 14 --color cost"],
    "explain": ["m scaled"],
    "diff": ["m frozen.pb", "frozen.pb retrained.meta", "m frozen.pb --json"],
    "verify": ["m m.onnx --json", "m m.onnx --data x.npz --json"],
    "run": ["m --feed x.npz"],
    "partition": ["m --min-size 1 --deny Erf --segments first", "m -o out --min-size 1 --deny Erf"],
    "passes": [""],
}
# Where an option rightly changes nothing: patterns for the job, and for the option.
IDLE = [
    ("freeze", "input-binary|checkpoint-version|restore-op-name|filename-tensor-name"),  # Idle in freeze_graph too.
    (".*--json", "verbose|per-node|quiet"),  # JSON is never shortened.
    ("(optimize|convert|quantize) m -o out.onnx", "device|layout"),  # ONNX is NCHW on every device.
    ("convert m.onnx -o out$", "strip-debug"),  # ONNX has no checks or prints.
    ("freeze.*--output_graph", "clear-devices"),  # It is the default there,
    ("freeze m", "noclear-devices"),  # and this one here.
    ("verify", "outputs-as"),  # Transposing both models' answers shows only where their layouts differ.
    ("optimize.*--verify", "seed"),  # Any inputs give no error here; the jobs of `verify` show its effect.
    (".*onnx", "inline-data"),  # The weights are there already.
    (".* -o out.onnx|convert m.onnx", "strip-metadata"),  # A translation has none.
    ("quantize.*--dtype", "interpret|verbose"),  # It is always interpreted, and its list of layers is short.
    ("", "force"),  # It is a permission; see test_force.
]
# Verifying is slow, and test_surgery.py does it with these. The other jobs show that they take effect.
IDLE += [("optimize.*--verify", "set|size|rename|(input|output)-type|(strip-)?metadata|(external|inline)-data")]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, tf = tmp_path_factory.mktemp("options"), tensorflow()
    with training.session() as opened:
        x = tf.placeholder(tf.float32, [None, 4, 4, 2], "x")
        gain = tf.placeholder_with_default(1.0, [], "gain")
        w, v = (training.variable(name, random(1, 1, 2, 2, seed=seed)) for seed, name in enumerate("wv"))
        with tf.name_scope("body/layer"):
            convolved = tf.nn.conv2d(
                x + sum(training.variable("b", random(2, seed=n)) for n in range(21)), w, 1, "SAME"
            )
        features = tf.nn.relu(tf.multiply(convolved, 3.0, "scaled"), "features")
        hidden = tf.nn.conv2d(tf.erf(tf.check_numerics(features, "features")), v, 1, "SAME")
        with tf.name_scope("head"), tf.device("/cpu:0"):
            result = tf.sin(tf.sin(hidden) + 0.0) * gain
        y = tf.identity(result, "y")
        training.train(opened)
        builder = tf.saved_model.Builder(str(folder / "m"))
        sides = {"x": x, "gain": gain}
        ways = {"serving_default": (sides, {"y": y}), "second": ({"x": x}, {"y": convolved})}
        ways = {key: tf.saved_model.predict_signature_def(*way) for key, way in ways.items()}
        builder.add_meta_graph_and_variables(opened, ["serve"], ways)
        builder.add_meta_graph(["other"], {"serving_default": ways["second"]})
        builder.save()
        w.load(random(1, 1, 2, 2, seed=5), opened)
        tf.train.Saver().save(opened, str(folder / "retrained"))
    saved = gir.to_message(gir.load(folder / "m"))
    saved.meta_graphs[0].graph_def.debug_info.files.append("train.py")
    (folder / "m" / "saved_model.pb").write_bytes(saved.SerializeToString())
    gir.save(gir.load(folder / "m"), folder / "m.onnx")
    gir.save(gir.load(folder / "m"), folder / "frozen.pb")
    np.savez(folder / "x.npz", x=random(2, 4, 4, 2), gain=np.float32(1))
    (folder / "saver.pbtxt").write_text("restore_op_name: 'absent' filename_tensor_name: 'x' save_tensor_name: 'y'")
    return folder


def options_of(command):
    actions = parser_for(command, command)._actions
    return {
        next(flag for flag in action.option_strings if flag.startswith("--")): action.nargs not in (0, "?")
        for action in actions
        if action.option_strings and action.dest != "help"
    }


@pytest.mark.parametrize(("command", "job"), [(command, job) for command in COMMANDS for job in JOBS[command]])
def test_each_option_takes_effect_or_is_refused(models, tmp_path, monkeypatch, capsys, command, job):
    def watched(self, model):
        report = Job.run(self, model)
        unwritten[:] = [gir.to_bytes(model)]
        return report

    unwritten = []  # `explain` tells of one node only, so look at all that it made.
    watching = type("Watching", (Job,), {"run": watched, "of": lambda **keywords: watching(*Job.of(**keywords))})
    monkeypatch.setattr("gir.api.reports.explain.Job", watching)

    def outcome(name, arguments):
        monkeypatch.chdir(shutil.copytree(models, tmp_path / name))
        Path("plugin.py").write_text(PLUGIN)
        status = dispatch([command, *shlex.split(arguments)])
        printed = [
            re.sub(r"\d\.\d{3} s|\"seconds\": .*", "", text).replace(os.getcwd(), "") for text in capsys.readouterr()
        ]
        return status, printed, snapshot(Path()), [*unwritten]

    plain = outcome("plain", job)
    assert plain[0] in (0, int(command == "diff")), plain[1]
    assert outcome("again", job) == plain
    ignored = []
    for flag, takes_value in options_of(command).items():
        is_idle = any(
            re.match(jobs, f"{command} {job}") and re.fullmatch(f"--(no)?({flags})", flag) for jobs, flags in IDLE
        )
        if not is_idle and (takes_value or flag not in job.split()):
            value = (VALUES.get((command, flag)) or VALUES[flag]) if takes_value else ""
            if f"{flag} {value}" not in job and outcome(flag, f"{job} {flag} {value}") == plain:
                ignored.append(flag)
    assert not ignored, " ".join(ignored)


@pytest.mark.parametrize("command", ["optimize", "convert", "freeze", "cost", "draw", "run", "partition"])
def test_an_empty_name_is_refused(models, tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(shutil.copytree(models, tmp_path / "models"))
    for flag in options_of(command).keys() & {"--output", "--report", "--segments", "--checkpoint", "--device"}:
        assert dispatch([command, *shlex.split(JOBS[command][0]), flag, ""]) == 2
        assert f"{flag} needs a name" in capsys.readouterr().err


@pytest.mark.parametrize("command", [name for name in COMMANDS if "--force" in options_of(name)])
def test_force(models, tmp_path, command):
    arguments = [command, *[str(shutil.copytree(models / "m", tmp_path / "m"))] * 2, "--outputs", "y"]
    arguments.insert(2, "-o")
    if command == "compose":
        arguments[2:2] = [arguments[1], "--connect", "y=x"]
    if command == "quantize":
        arguments += ["--dtype", "bfloat16", "--max-error", "9"]
    if command != "convert":
        assert dispatch(arguments) == 1
    assert dispatch([*arguments, "--force"]) == 0
