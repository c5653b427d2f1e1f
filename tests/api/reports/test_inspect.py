"""`gir explain`, `gir draw`, the report page, and the attribute graph."""

import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import networkx
import numpy as np
import onnx
import pytest
from referees import onnx_model, random, tf_graph

import gir
from gir.api.reports.draw import draw
from gir.api.reports.explain import explain
from gir.cli.main import dispatch
from gir.exporters.pictures import svg

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)

HOSTILE = '<img src=x>"&lt;\\N\x1b[2J]]>\\'
SHOWN = HOSTILE.replace("\x1b", "\\x1b")


def conv_net(last="y = Relu(bn)"):
    text = f"""g (float[n,2,6,6] x) => (float[n,3,4,4] y) {{
        same = Identity(x)\n conv = Conv(same, w)\n bn = BatchNormalization(conv, s, b, b, s)\n {last}
        idle = Sin(x) }}"""
    return onnx_model(text, w=random(3, 2, 3, 3), s=np.ones(3, np.float32), b=random(3))


def hostile_model():
    model = conv_net()
    model.graph.node[3].name = HOSTILE
    model.graph.node.add(op_type=HOSTILE, domain="local", input=["y"], output=["z"])
    return model


def texts(picture):
    return [element.text for element in ElementTree.fromstring(picture).iter("{http://www.w3.org/2000/svg}text")]


def boxes(dot):
    return dot.count("fillcolor=")


def test_explain_follows_a_node_into_its_replacement():
    story = explain(conv_net(), "conv")
    assert "= Conv(x, " in story.after and "BatchNormalization" in story.fate[0]
    assert story.sources == ["'conv' (Conv)", "'bn' (BatchNormalization)"]
    assert story.rules[-1] == story.fate[-1].split()[0]


def test_explain_tells_what_became_of_nodes_that_are_gone():
    assert "by the existing 'x'" in explain(conv_net(), "same").fate[0]
    assert explain(conv_net(), "idle").after is None


def test_explain_names_a_second_consumer():
    reasons = "\n".join(explain(conv_net("y = Add(bn, conv)"), "bn").reasons)
    assert "'conv' has a second consumer, 'y'" in reasons


def test_explain_says_what_fast_math_would_allow():
    model = onnx_model("g (float[2] x) => (float[2] y) { a = Add(x, zero)\n y = Sin(a) }", zero=np.float32(0))
    assert "--fast-math" in str(explain(model, "a"))
    assert "= Input(" in explain(model, "a", fast_math=True).after


def test_the_explain_command(tmp_path, capsys):
    onnx.save(hostile_model(), path := str(tmp_path / "m.onnx"))
    assert dispatch(["explain", path, "z"]) == 0
    printed = capsys.readouterr().out
    assert "opaque" in printed and "\\x1b[2J" in printed and "\x1b" not in printed
    assert dispatch(["explain", path, "comv"]) == 1
    assert "did you mean 'conv'" in capsys.readouterr().err


def test_a_picture_has_types_weights_and_names_as_text():
    shown = [text.strip() for text in texts(draw(hostile_model()))]
    assert {"Conv", "float32[3,2,3,3]", "float32[n,3,4,4]"} <= set(shown)
    assert shown.count(SHOWN) == 2


def test_control_edges_are_dashed_and_devices_coloured():
    def build(tf, x):
        with tf.control_dependencies([tf.sin(x)]), tf.device("/device:GPU:1"):
            return tf.cos(x)

    dot = draw(tf_graph(build, x=random(2)), "dot", color="device")
    assert dot.count("style=dashed") == 1 and "/device:GPU:1</td>" in dot


@pytest.mark.parametrize(("color", "legend"), [("cost", "up to"), ("layout", "nchw"), ("segment", "segment 0")])
def test_colours_set_the_convolution_apart(color, legend):
    dot = draw(conv_net(), "dot", color=color)
    conv, given = (next(line for line in dot.splitlines() if f"<b>{name}</b>" in line) for name in ("Conv", "x"))
    assert legend in dot and conv.partition("fillcolor")[2] != given.partition("fillcolor")[2]


def long_chain(name):
    names = ["x", *map(name, range(1000))]
    nodes = [onnx.helper.make_node("Sin", [names[i]], [names[i + 1]]) for i in range(1000)]
    model = onnx_model("g (float[2] x) => () {}")
    model.graph.node.extend(nodes)
    return model


def test_large_graphs_collapse_by_scope_or_else_into_stages():
    scoped = long_chain(lambda i: f"net/block{i // 50}/layer{i // 10}/{i}")
    assert [boxes(draw(scoped, "dot", depth=depth)) for depth in (None, 1, 2, 0)] == [21, 21, 101, 1001]
    assert 12 <= boxes(draw(long_chain(lambda i: f"v{i}"), "dot")) <= 90
    assert boxes(draw(scoped, "dot", around="net/block3/layer15/150", radius=2)) == 5


def test_graphml_and_node_link_json_are_read_by_networkx(tmp_path):
    onnx.save(hostile_model(), tmp_path / "m.onnx")
    for name in ("m.graphml", "m.json"):
        assert dispatch(["draw", str(tmp_path / "m.onnx"), "-o", str(tmp_path / name)]) == 0
    links = json.loads((tmp_path / "m.json").read_text())
    for graph in (networkx.read_graphml(tmp_path / "m.graphml"), networkx.node_link_graph(links, edges="edges")):
        named = {data["name"]: node for node, data in graph.nodes(data=True)}
        assert graph.nodes[named[SHOWN]]["op_type"] == "Relu"
        assert graph.edges[named["b"], named["bn"]] == {"ports": "0:2 0:3", "types": "float32[3]", "control": False}


def test_pictures_need_no_program_on_the_path(monkeypatch, capfd):
    monkeypatch.setenv("PATH", "")
    assert "Conv" in texts(gir.load(conv_net())._repr_svg_())
    assert capfd.readouterr() == ("", "")


def test_a_layout_that_is_too_large_or_too_slow_is_refused(monkeypatch):
    monkeypatch.setattr(svg, "MAX_SECONDS", 0)
    with pytest.raises(gir.GirError, match=r"after 0 seconds.*--depth"):
        draw(conv_net())
    monkeypatch.setattr("gir.api.reports.draw._HOPELESS_BOXES", 3)
    with pytest.raises(gir.GirError, match="6 boxes are too many"):
        draw(conv_net())
    assert boxes(draw(conv_net(), "dot")) == 7


@pytest.mark.parametrize(
    ("module", "said"),
    [("raise ImportError('libX11.so.6')", "libX11.*apt install"), ("import os; os._exit(9)", "it crashed")],
)
def test_without_graphviz_a_report_and_a_notebook_say_why(monkeypatch, tmp_path, module, said):
    (tmp_path / "pygraphviz.py").write_text(module)
    monkeypatch.syspath_prepend(tmp_path)
    model = gir.load(conv_net())
    with pytest.warns(UserWarning, match=said):
        assert model._repr_svg_() is None
    gir.write_report(tmp_path / "report.html", gir.optimize(model), model, model)
    assert re.search(f"There is no picture.*{said}", (tmp_path / "report.html").read_text())


def annotated(message, **values):
    model = gir.load(message)
    networkx.set_node_attributes(model.graph.digraph, {model.graph.node(n): v for n, v in values.items()}, "cost")
    return model


def fills(dot):
    """By what each box says of the annotation, and by the legend's entries."""
    legend = {text: fill for fill, text in re.findall(r'<td bgcolor="(#\w+)">(.*?)</td>', dot)}
    return dict(re.findall(r'>cost: (.*?)<.*fillcolor="(#\w+)"', dot)), legend


def test_numbers_are_coloured_on_a_scale():
    model = annotated(conv_net(), conv=np.float32(-1), bn=2.5, y=10, same=float("nan"), idle=float("inf"))
    shown, legend = fills(draw(model, "dot", color="cost"))
    assert list(legend) == ["-1", "2.5", "10"] and shown.keys() - legend.keys() == {"inf"}
    greens = [shown[number][3:5] for number in legend]
    assert greens[0] > greens[1] > greens[2] and legend.items() <= shown.items()


def test_other_values_get_a_colour_each():
    model = annotated(long_chain(lambda i: f"v{i}"), **{f"v{i}": f"kind {i}" for i in range(20)})
    shown, legend = fills(draw(model, "dot", color="cost", depth=0))
    assert shown == legend and len(set(legend.values())) == 20
    assert SHOWN in texts(draw(annotated(conv_net(), conv=HOSTILE, bn=[1], y=True), color="cost"))
    with pytest.raises(gir.GirError, match="cannot colour by 'price'"):
        draw(model, color="price")


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ('{"*": 1, "conv": {"cost": 7, "other": 0}, "bn:0": 2}', None),
        ('{"comv": 1}', "did you mean 'conv'"),
        ('{"conv": {"cots": 1}}', "gives no node the annotation 'cost'"),
        ("[1]", "must map nodes' names"),
        ("{", "not JSON"),
    ],
)
def test_annotations_come_from_a_file(tmp_path, capsys, content, said):
    onnx.save(conv_net(), tmp_path / "m.onnx")
    (file := tmp_path / "costs.json").write_text(content)
    status = dispatch(["draw", str(tmp_path / "m.onnx"), "--color", "cost", "--annotations", str(file)])
    printed = capsys.readouterr()
    if said:
        assert status == 1 and said in printed.err and "costs.json" in printed.err
    else:
        assert status == 0 and list(fills(printed.out)[1]) == ["1", "2", "7"]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.mark.skipif(BROWSER is None, reason="no browser is installed")
def test_the_report_in_a_browser(tmp_path):
    model, page = tmp_path / "m.onnx", tmp_path / "report.html"
    onnx.save(hostile_model(), model)
    assert dispatch(["optimize", str(model), "-o", str(tmp_path / "out.onnx"), "--report", str(page)]) == 0
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    command = [BROWSER, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    shown = Page(subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout)
    assert "svg" in shown.tags and not shown.tags & {"img", "script"} and not shown.links
    assert shown.texts.count(SHOWN) == 5  # In the table of operators, and twice in each picture.
    at = shown.texts.index("BatchNormalization", shown.texts.index("Operators"))
    assert shown.texts[at + 1 : at + 3] == ["1", "0"] and "simplify" in shown.texts
    assert shown.texts.index("Graph") < shown.texts.index("Operators")
