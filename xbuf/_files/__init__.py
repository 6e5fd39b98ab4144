"""Byte sources, and the header reader of each checkpoint format."""
