"""Calls of a sharded model: its entry points, their programs, and plain Python for the rest."""
