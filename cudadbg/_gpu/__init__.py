"""Questions about the GPUs: their contexts, streams and hardware."""
