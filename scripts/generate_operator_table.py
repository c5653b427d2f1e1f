"""Write docs/operators.md from the dialects' registries."""

import textwrap
from collections.abc import Iterable
from pathlib import Path

from gir import dialects
from gir.dialects.base import Dialect
from gir.dialects.onnx.dialect import onnx
from gir.discovery import index_of
from gir.ops.base import Op

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
ANY_OPSET = 1000
TARGETS = ("tf", "onnx", "tflite")

TEXT = """\
# Operators

`python scripts/generate_operator_table.py` writes this page from gir's registries.

gir reads a native node as a neutral operator, and writes a neutral operator as native nodes. A node converts if gir
reads it and can write what it reads. Any other node is *opaque*: `optimize` keeps it as it is, and `convert` refuses
the model and names it. A listed type is still opaque with an attribute value that gir does not model, and writing
declines where the target lacks the element type or the mode. `gir explain` gives the reason for one node.

## Read from ONNX

{onnx_read}

These are converted through the function bodies that ONNX defines for them, and are otherwise opaque:

{onnx_bodies}

These are opaque:

{onnx_opaque}

## Read from TensorFlow

{tf_read}

TensorFlow's other {tf_opaque:,} operator types are opaque.

## Read from TFLite

{tflite_read}

These are opaque:

{tflite_opaque}

## Neutral operators

*Evaluated* operators have a numpy evaluator, which folds them on constants; `gir run` also runs control flow.
*Native* means that the dialect has an emitter for it; *spelled out*, that conversion builds it from simpler operators.

| operator | family | evaluated | to TensorFlow | to ONNX | to TFLite |
| --- | --- | --- | --- | --- | --- |
{rows}
"""


def listed(names: Iterable[str]) -> str:
    return textwrap.fill(", ".join(sorted(name.replace("_", r"\_") for name in names)), 120, break_long_words=False)


def subclasses(op: type[Op]) -> set[type[Op]]:
    return {found for child in op.__subclasses__() for found in (child, *subclasses(child))}


def evaluated(op: type[Op]) -> bool:
    return op.evaluate is not Op.evaluate


def is_abstract(op: type[Op]) -> bool:
    """What several operators have in common, which no node is read as or written from."""
    return bool(op.__subclasses__()) and not any(op in dialects.named(name).emitters for name in TARGETS)


def written(op: type[Op], dialect: Dialect) -> str:
    return "native" if op in dialect.emitters else "spelled out" if op.decompose is not Op.decompose else ""


def page() -> str:
    tf, tflite = map(dialects.named, ("tf", "tflite"))
    index_of("gir.ops").load_all()
    unread = [name for name in onnx.known_op_types() if name not in onnx.viewers]
    schemas = {name: onnx.schema(*reversed(name.rpartition("::")[::2]), ANY_OPSET) for name in unread}
    with_body = {name for name, schema in schemas.items() if schema and schema.has_body}
    rows = [
        (op.__module__.split(".")[2], op.__name__, "yes" * evaluated(op), *targets)
        for op in subclasses(Op)
        if op.__module__.startswith("gir.ops.")
        and not is_abstract(op)
        and any(targets := [written(op, dialects.named(name)) for name in TARGETS])
    ]
    return TEXT.format(
        onnx_read=listed(name for name in onnx.viewers if not name.startswith(("gir::", "*"))),
        onnx_bodies=listed(with_body),
        onnx_opaque=listed(set(unread) - with_body),
        tf_read=listed(name for name in tf.viewers if not name.startswith(("gir::", "*"))),
        tf_opaque=len(set(tf.known_op_types()) - tf.viewers.keys()),
        tflite_read=listed(name for name in tflite.viewers if not name.startswith("gir::")),
        tflite_opaque=listed(set(tflite.known_op_types()) - tflite.viewers.keys()),
        rows="\n".join(f"| {' | '.join([name, family, *rest])} |" for family, name, *rest in sorted(rows)),
    )


if __name__ == "__main__":
    PAGE.write_text(page())
