"""Why an array cannot be read, in words."""

from .._native import core

BROKEN = "The library that made it describes it wrongly: "
_REASONS: dict[str, tuple[type[Exception], str]] = {
    "dtype": (TypeError, "Its dtype ({}) is not a bool, an integer or a float of 16 to 64 bits."),
    "kind": (TypeError, "Its dtype ({}) is not one that this check can bound."),
    "device": (TypeError, "It is on neither the host nor an NVIDIA GPU (DLPack device {})."),
    "capsule": (TypeError, "Its __dlpack__ returned {}, not an unused DLPack capsule."),
    "version": (TypeError, "It uses DLPack {}, and cudadbg reads version 1."),
    "silent_producer": (TypeError, "Its DLPack export failed without giving a reason."),
    "rank": (ValueError, f"It has {{}} dimensions, and cudadbg reads 0 to {core.MAX_RANK}."),
    "null": (ValueError, "It has elements but no memory: its data pointer is null."),
    "no_shape": (ValueError, BROKEN + "the shape is missing."),
    "negative_size": (ValueError, BROKEN + "a dimension has the size {}."),
    "strides": (ValueError, BROKEN + "the strides {} do not match the shape."),
    "too_large": (ValueError, "Its shape and strides are too large for any real array."),
    "misaligned": (ValueError, "Its elements are not aligned to {} bytes, which a GPU requires."),
    "not_device_memory": (ValueError, "Its address is not GPU memory. Was it freed?"),
    "past_allocation": (ValueError, BROKEN + "it runs past the end of its GPU memory."),
    "other_context": (ValueError, "It belongs to a CUDA context other than the GPU's primary one."),
    "capturing": (RuntimeError, "Reading it now would spoil the CUDA graph capture in progress."),
    "first_use_in_capture": (
        RuntimeError,
        "This is the first check on this GPU, and an NVIDIA driver older than CUDA 12.3 cannot "
        "load cudadbg's kernels during a CUDA graph capture. Run the same code once before the "
        "capture.",
    ),
    "slots": (RuntimeError, "All {} result slots on this GPU were lost to earlier driver errors."),
}


class UnusableArray(Exception):
    """Python's own refusal. `cause` is a sentence that starts with "It"."""

    def __init__(self, error_type: type[Exception], cause: str) -> None:
        super().__init__(error_type, cause)
        self.error_type, self.cause = error_type, cause


REFUSALS = (core.Refusal, UnusableArray)


def to_error(refusal: core.Refusal | UnusableArray, action: str) -> Exception:
    """Makes the user's error. `action` is what could not be done, such as "check y"."""
    if isinstance(refusal, UnusableArray):
        error = refusal.error_type(f"Cannot {action}. {refusal.cause}")
    else:
        error_type, cause = _REASONS[refusal.reason]
        error = error_type(f"Cannot {action}. {cause.format(refusal.detail)}")
    error.__cause__ = refusal.__cause__
    return error
