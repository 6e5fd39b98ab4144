"""Whole trees on the move: `plan`, `load` and `save`."""
