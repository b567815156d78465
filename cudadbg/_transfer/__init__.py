"""Moving data between the host and a GPU."""
