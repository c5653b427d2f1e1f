"""Seeded random graphs for ONNX and TensorFlow, and so for TFLite, built and judged by the real frameworks.

`makers` builds a graph one operator at a time, and asks the runtime for shapes, so every graph is valid. The other
modules' motifs are the shapes of graph that rules look for, and their near misses. `trials` puts gir to work on them.
"""
