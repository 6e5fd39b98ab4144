"""Tagged-axis buffers in files, in host memory and on JAX devices."""
