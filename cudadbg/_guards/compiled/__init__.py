"""The guards inside the code that torch.compile makes with Inductor."""
