"""The messages that explain() knows. What an error code or an assert means is the catalogue's."""

import enum
from collections.abc import Iterator
from typing import NamedTuple

from .._catalog import asserts, error_codes
from .._catalog.error_codes import DRIVER_ADVICE, FATAL, FORK_ADVICE, HARDWARE_ADVICE
from .._gpu import xid
from .result import Kind
from .search import Phrase, phrase, squash


class Weight(enum.IntEnum):
    """A sign yields to any of a lower weight, wherever in the log that is."""

    CAUSE = 0
    VAGUE = 1
    DISGUISE = 2
    WAITING = 3
    AFTERMATH = 4


class Meaning(NamedTuple):
    kind: Kind
    headline: str
    advice: str
    needs_restart: bool | None
    traceback_trusted: bool | None
    weight: Weight = Weight.CAUSE
    ops: tuple[str, ...] = ()


class Sign(NamedTuple):
    """`cause` is set where the sign is an assert's condition or its equivalent on the host."""

    text: str
    phrase: Phrase
    meaning: Meaning
    cause: asserts.Cause | None = None


def _fault(code: int) -> Meaning:
    title, meaning, is_hardware = FATAL[code]
    headline = f"The GPU stopped with this error: {title}."
    if is_hardware:
        return Meaning("hardware", headline, f"{meaning}\n{HARDWARE_ADVICE}", True, False)
    kinds: dict[int, Kind] = {702: "timeout", 810: "driver"}
    return Meaning(
        kinds.get(code, "illegal_access"),
        headline,
        meaning,
        True,
        False,
        Weight.VAGUE if code == 719 else Weight.CAUSE,
    )


def _driver(headline: str, advice: str, *, needs_restart: bool = True) -> Meaning:
    return Meaning("driver", headline, advice, needs_restart, True)


def _no_start(code: int) -> Meaning:
    return _driver(f"CUDA could not start (error {code}).", DRIVER_ADVICE[code])


def _disguise(headline: str, cause: str, weight: Weight = Weight.DISGUISE) -> Meaning:
    advice = (
        f"{cause} Look further up the log, and in stderr or the notebook server's log, for a line "
        "with `Assertion`.\nIf the process is still running, `cudadbg.health()` settles it: "
        "poisoned means that a kernel faulted earlier."
    )
    return Meaning("ambiguous", headline, advice, None, False, weight)


def _host(cause: asserts.Cause) -> Meaning:
    headline = "A bad value was caught on the CPU. This is not a GPU fault."
    return Meaning("unknown", headline, cause.advice, False, True, ops=cause.ops)


ASSERT = _fault(error_codes.ASSERT)._replace(
    kind="device_assert", headline="A GPU kernel refused a value (a device-side assert)."
)
ILLEGAL_ACCESS = _fault(error_codes.ILLEGAL_ADDRESS)._replace(
    headline="A GPU kernel touched memory that is not its own (an illegal memory access)."
)
_FAULTS = {code: _fault(code) for code in FATAL} | {
    error_codes.ASSERT: ASSERT,
    error_codes.ILLEGAL_ADDRESS: ILLEGAL_ACCESS,
}
_OUT_OF_MEMORY = Meaning(
    "out_of_memory",
    "The GPU ran out of memory.",
    "Use a smaller batch or shorter sequences, evaluate under torch.no_grad(), and keep "
    "loss.item() in place of loss. `nvidia-smi` shows what other processes hold.\n"
    "In a notebook, the last traceback keeps its tensors alive until another error replaces it.",
    False,
    True,
)
_FORK = Meaning("fork", "A forked process tried to use the GPU.", FORK_ADVICE, False, True)
_LOST_GPU = Meaning("hardware", "The machine lost its GPU.", HARDWARE_ADVICE, True, False)
_LIBRARY = _disguise(
    "A CUDA library failed, and its message does not say why.",
    "Usually an earlier kernel met a bad label or token id, and this call was the first to notice. "
    "It can also mean too little GPU memory, or a library that does not match PyTorch.",
)
_RUN_HEALTH = error_codes.UNKNOWN_DRIVER_ADVICE

# Each meaning, with the messages that have it.
_MESSAGES: dict[Meaning, list[str]] = {
    ASSERT: ["device-side assert triggered", "cudaErrorAssert", "CUDA_ERROR_ASSERT"],
    ILLEGAL_ACCESS: [
        "an illegal memory access was encountered",
        "cudaErrorIllegalAddress",
        "CUDA_ERROR_ILLEGAL_ADDRESS",
    ],
    _FAULTS[214]: ["uncorrectable ECC error encountered", "CUDA_ERROR_ECC_UNCORRECTABLE"],
    _FAULTS[220]: ["uncorrectable NVLink error detected"],
    _FAULTS[226]: ["Invalid access of peer GPU memory over nvlink"],
    _FAULTS[702]: ["the launch timed out and was terminated", "CUDA_ERROR_LAUNCH_TIMEOUT"],
    _FAULTS[714]: ["hardware stack error"],
    _FAULTS[715]: ["an illegal instruction was encountered", "CUDA_ERROR_ILLEGAL_INSTRUCTION"],
    _FAULTS[716]: ["CUDA error: misaligned address", "[CUDA]: misaligned address"],
    _FAULTS[717]: ["operation not supported on global/shared address space"],
    _FAULTS[718]: ["invalid program counter"],
    _FAULTS[719]: ["unspecified launch failure", "CUDA_ERROR_LAUNCH_FAILED"],
    _LOST_GPU: ["GPU has fallen off the bus", "Unable to determine the device handle for GPU"],
    _OUT_OF_MEMORY: [
        "CUDA out of memory",
        "CUDA error: out of memory",
        "cuda runtime error (2) : out of memory",
        "[CUDA]: out of memory",
        "Cuda failure 2 'out of memory'",
        "Cuda failure 'out of memory'",
        "cudaErrorMemoryAllocation",
        "cupy.cuda.memory.OutOfMemoryError",
        "RESOURCE_EXHAUSTED: Out of memory",
    ],
    _FORK: ["Cannot re-initialize CUDA in forked subprocess", "This process was forked from one"],
    _FORK._replace(
        headline="CUDA could not start, most likely because this process was forked.",
        advice=f"{FORK_ADVICE}\nIf nothing was forked: {_RUN_HEALTH}",
        weight=Weight.VAGUE,
    ): [
        "CUDA error: initialization error",
        "cuda runtime error (3) : initialization error",
        "cudaErrorInitializationError",
    ],
    _no_start(35): ["CUDA driver version is insufficient", "driver on your system is too old"],
    _no_start(34): ["CUDA driver is a stub library"],
    _no_start(46): ["CUDA-capable <any> busy or unavailable"],
    _no_start(802): ["system not yet initialized"],
    _no_start(803): ["unsupported display driver / cuda driver", "Driver/library version mismatch"],
    _no_start(804): ["forward compatibility was attempted on non supported HW"],
    _no_start(999)._replace(weight=Weight.VAGUE): [
        "CUDA unknown error",
        "CUDA error: unknown error",
    ],
    _driver("CUDA could not start.", _RUN_HEALTH)._replace(weight=Weight.VAGUE): [
        "Unexpected error from cudaGetDeviceCount"
    ],
    _driver("PyTorch found no GPU that it can use.", _RUN_HEALTH)._replace(weight=Weight.VAGUE): [
        "No CUDA GPUs are available",
        "no CUDA-capable device is detected",
        "Found no NVIDIA driver on your system",
        "Torch not compiled with CUDA enabled",
    ],
    _driver(
        "PyTorch, or an extension, has no code for this GPU.",
        "Install a build for this GPU's compute capability, or rebuild the extension with "
        "TORCH_CUDA_ARCH_LIST set to it. `python -m cudadbg health` compares the two.",
        needs_restart=False,
    ): ["no kernel image is available for execution"],
    _driver(
        "The program asked for a GPU that is not there.",
        "GPUs are numbered from 0 after CUDA_VISIBLE_DEVICES is applied. Compare the index, or "
        "the number of processes per node, with torch.cuda.device_count().",
        needs_restart=False,
    ): ["invalid device ordinal"],
    _driver(
        "The driver refused to launch a kernel of this size.",
        "A tensor is probably empty, or too large for this op: a batch above 65,535, or more "
        "than 2^31 elements. Print the shapes at this line, and split the batch.",
        needs_restart=False,
    ): ["invalid configuration argument"],
    _driver(
        "CUDA was used while the process was exiting.",
        f"{DRIVER_ADVICE[4]} Join threads and free GPU objects before the end. If "
        "the exit was unexpected, its reason is earlier in the log.",
        needs_restart=False,
    )._replace(weight=Weight.AFTERMATH): ["CUDA error: driver shutting down"],
    Meaning(
        "capture",
        "Something that waits for the GPU ran during a CUDA graph capture.",
        "Move .item(), .cpu(), print(tensor), `if tensor:` and ops whose output shape depends "
        "on values (nonzero, x[mask]) out of the captured code.",
        False,
        True,
    ): [
        "operation not permitted when stream is capturing",
        "cudaErrorStreamCaptureUnsupported",
        "operation failed due to a previous error during capture",
    ],
    Meaning(
        "timeout",
        "A rank gave up waiting for the others.",
        "The rank that reports a timeout is often healthy: another one crashed, hung, or "
        "skipped a collective. Explain all the ranks' logs together: "
        "`cat *.log | cudadbg explain`.\n"
        "Next time start the job with `cudadbg run`; `cudadbg report DIR` then names the rank "
        "that failed first.",
        True,
        False,
        Weight.WAITING,
    ): ["Watchdog caught collective operation timeout", "ProcessGroupNCCL's watchdog got stuck"],
    _LIBRARY: [
        "cublas runtime error",
        "CUSOLVER_STATUS_INTERNAL_ERROR",
        "Unable to find a valid cuDNN algorithm",
        "unable to find an engine to execute this computation",
        *(
            f"{library}_STATUS_{status}"
            for library in ("CUBLAS", "CUDNN")
            for status in (
                "NOT_INITIALIZED",
                "ALLOC_FAILED",
                "EXECUTION_FAILED",
                "INTERNAL_ERROR",
                "MAPPING_ERROR",
            )
        ),
    ],
    _disguise(
        "NCCL met a CUDA error, and its message does not say which.",
        "This rank's GPU probably faulted or ran out of memory. NCCL_DEBUG=WARN prints which.",
    ): ["ncclUnhandledCudaError"],
    _disguise(
        "YOLOX reported low memory, which may not be true.",
        "It says so for any error in label assignment, often a class id past num_classes.",
    ): ["OOM RuntimeError is raised due to the huge memory cost"],
    _disguise(
        "Lightning failed while cleaning up after an earlier error.",
        "Its teardown moves the model to the CPU, which fails once a kernel has faulted.",
        Weight.AFTERMATH,
    ): ["self.lightning_module.cpu()"],
    _disguise(
        "A logger could not print a tensor.",
        "GPU tensors cannot be read once a kernel has faulted.",
        Weight.AFTERMATH,
    ): ["<unprintable Tensor object>"],
    Meaning(
        "unknown",
        "cudadbg caught a bad value.",
        "The error's own message names the value and its place. If it says that the check was "
        "deferred, go to the line under 'It was made at', not to the traceback's. To find the "
        "sample, use cudadbg.scan_targets(dataset, n_classes).",
        False,
        None,
        Weight.VAGUE,  # programs catch it, and go on
    ): ["cudadbg.CheckError:"],
}

# PyTorch appends "Search for `cudaErrorName' in https://..." to unrelated errors too.
_NOT_A_TRAILER = rb"(?!inhttps)"
# The old CPU loss words its assert as the kernel does, but goes on to name its file.
_NOT_OLD_CPU_CODE = rb"(?!at.{0,200}?thnngeneric)"
_SHORTEST_CONDITION = 15

ASSERT_LINE = Sign(
    "Assertion failed",
    phrase("thread: <n> Assertion", rb"(?:.{0,400}?failed|.{0,400})"),
    ASSERT,
)
SANITIZER = Sign(
    "compute-sanitizer: Invalid access",
    Phrase(b"invalid", rb"invalid(?:global|shared|local)(?:read|write|atomic)ofsize"),
    ILLEGAL_ACCESS,
)
OWN_REPORTS = tuple(
    Sign(title, phrase(f"{title} on cuda:<n> (CUDA error"), _FAULTS[code])
    for code, (title, *_) in FATAL.items()
)


def _condition(text: str) -> Phrase:
    if text.endswith("..."):
        return phrase(text)
    # Alone, a very short condition could be the end of some other one.
    is_short = len(squash(f"{text} failed".encode())) < _SHORTEST_CONDITION
    return phrase(f"{'Assertion' if is_short else ''} {text} failed", _NOT_OLD_CPU_CODE)


def _xid_sign(number: int, meaning: Meaning) -> Sign:
    return Sign(
        f"Xid {number}", phrase("NVRM: Xid (PCI:", rb"[0-9a-f]{8}%d(?!\d)" % number), meaning
    )


def _shown(text: str) -> str:
    return text.replace("<n>", "N").replace("<any>", "...").removeprefix("Error: ").strip()


def _signs() -> Iterator[Sign]:
    yield from (ASSERT_LINE, SANITIZER, *OWN_REPORTS)
    for meaning, texts in _MESSAGES.items():
        yield from (Sign(_shown(text), phrase(text, _NOT_A_TRAILER), meaning) for text in texts)
    for cause in asserts.CAUSES:
        for text in cause.asserts:
            yield Sign(text.removeprefix("Assertion "), _condition(text), ASSERT, cause)
        for text in cause.on_host:
            yield Sign(_shown(text), phrase(text, rb"(?!failed)"), _host(cause), cause)
    for number, event in xid.HARDWARE_EVENTS.items():
        yield _xid_sign(number, _LOST_GPU._replace(headline=f"The driver reported {event}."))
    for number in (13, 31):  # what a program's own bad address looks like to the driver
        yield _xid_sign(number, ILLEGAL_ACCESS._replace(weight=Weight.VAGUE))


SIGNS = tuple(_signs())
PHRASES = tuple(sign.phrase for sign in SIGNS)
