"""The guards, which check an op's operands before PyTorch's kernel sees them."""
