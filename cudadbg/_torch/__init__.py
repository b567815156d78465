"""Facts about PyTorch for every layer. Importing these modules does not import PyTorch."""
