"""Following the batches of DataLoaders, to name the sample behind a bad value."""
