"""Host memory: allocation, copies, casts and `HostBuffer`."""
