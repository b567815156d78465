"""What CUDA's errors and PyTorch's asserts mean, and the hints for bad values."""
