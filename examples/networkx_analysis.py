"""Ask networkx about a model: how deep it is, and which tensors every path must go through.

Usage: networkx_analysis.py [MODEL]
"""

import sys

import networkx
from quickstart import build

import gir

model = gir.load(sys.argv[1]) if sys.argv[1:] else build()
digraph = model.graph.digraph

longest = networkx.dag_longest_path(digraph)
print(f"The longest path has {len(longest)} nodes: {' > '.join(node.op_type for node in longest)}")

dominators = networkx.immediate_dominators(digraph, longest[0])
node = longest[-1]
print("The model can be cut in two at:")
while (node := dominators[node]) is not longest[0]:
    print(f"  {node.output.name}: {node.output.type}")
