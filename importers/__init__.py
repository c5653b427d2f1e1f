"""Bytes to IR."""
