"""IR to IR: the passes, their registry, and the pipelines."""
