"""The Python side of the launch recorder."""
