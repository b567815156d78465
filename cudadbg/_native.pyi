from . import _core as core

__all__ = ["core"]
