"""The folder that `cudadbg run` puts on PYTHONPATH. Nothing else may be in it."""
