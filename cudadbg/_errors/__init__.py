"""The exception types, and the latest error."""

from .types import GpuUnavailable as GpuUnavailable  # pickles from release 0.1 look for it here
