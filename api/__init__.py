"""Whole jobs: everything that a command does is one call here."""
