"""health(): whether the GPU can be used."""
