"""Platforms, device buffers, and the copies between host and devices."""
