"""Slicing, joining, gathering and padding."""
