"""Turning a dead context into a DeviceFault."""
