"""Calls, branches, loops, and the lists that they carry."""
