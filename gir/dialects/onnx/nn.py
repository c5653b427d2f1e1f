"""Convolution, pooling, normalization and resizing."""
