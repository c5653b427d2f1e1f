"""A pipeline of one's own, with a pass of one's own, that dumps the IR after each step."""

from quickstart import build

import gir


@gir.graph_pass()
def find_large_weights(context: gir.Context, *, at_least: int = 1024) -> None:
    """Note each weight with this many elements."""
    for node in context.model.nodes():
        if isinstance(node.op, gir.ops.Constant) and node.op.tensor.size >= at_least:
            context.note(f"{node.title} is a {node.op.tensor.type}")


def dump(step: gir.Step, context: gir.Context) -> None:
    print(f"--- after {step.name}\n{context.model}")


steps = "remove_passthrough constant_folding fold_affine find_large_weights(at_least=10000)"
print(gir.optimize(build(), passes=steps, after_each=dump))
