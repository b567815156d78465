"""What tools/hardware runs: the stages, and experiments on what NVIDIA leaves undocumented."""
