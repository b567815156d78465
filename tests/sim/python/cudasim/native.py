"""Prototypes for core/control.cpp."""

import ctypes
from ctypes import (
    CFUNCTYPE,
    POINTER,
    c_bool,
    c_char_p,
    c_int,
    c_int64,
    c_size_t,
    c_uint64,
    c_void_p,
)

TrapCallback = CFUNCTYPE(None, c_uint64, c_char_p)
StepCallback = CFUNCTYPE(None, c_uint64)

_PROTOTYPES = {
    "exchange_setting": (c_bool, c_char_p, POINTER(c_int64)),
    "counts": (None, POINTER(c_uint64)),
    "initialised": (c_bool,),
    "context_error": (c_int, c_int),
    "set_trap": (None, c_uint64, c_char_p, c_int, c_int64, c_bool, TrapCallback),
    "open_launch_log": (c_size_t,),
    "close_launch_log": (c_char_p, c_size_t),
    "open_call_log": (c_size_t,),
    "close_call_log": (c_char_p, c_size_t),
    "call_counts": (c_char_p,),
    "fail_call": (None, c_char_p, c_int, c_int64),
    "block_calls": (None, c_char_p),
    "hang_device": (c_bool, c_int),
    "hang_stream": (c_bool, c_int, c_void_p),
    "release": (None,),
    "revive": (None,),
    "launch": (c_int, c_int, c_void_p, c_char_p, c_bool),
    "set_health": (c_bool, c_int, POINTER(c_int64)),
    "report_xid": (c_bool, c_int, c_uint64),
    "settle": (c_bool,),
    "is_allocated": (c_bool, c_void_p),
    "expect_assert": (None, c_char_p, c_int),
    "expect_readback": (None, c_int),
    "capture_step": (c_bool, c_void_p, c_uint64, StepCallback),
    "next_released_step": (c_uint64,),
}


def __getattr__(name):
    """Bound on first use, so that a process which is not simulated can still start one that is."""
    if name not in _PROTOTYPES:
        raise AttributeError(name)
    try:
        function = ctypes.CDLL(None)[f"cudasim_{name}"]
    except AttributeError:
        raise RuntimeError("this process was not started by tests/sim/run.py") from None
    function.restype, *function.argtypes = _PROTOTYPES[name]
    globals()[name] = function
    return function
