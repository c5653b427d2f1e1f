"""Quantizing a model within an error budget."""
