"""Array libraries other than NumPy and PyTorch, reduced to the protocol that each speaks."""

import ctypes


class Dlpack:
    """Passes another array's __dlpack__ on, and notes what it was asked."""

    def __init__(self, array):
        self.array = array
        self.options = None

    def __dlpack__(self, **options):
        self.options = options
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldDlpack(Dlpack):
    """From before DLPack 1.0: no max_version, and an unversioned capsule."""

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class CudaInterface:
    def __init__(self, tensor, **changes):
        self.tensor = tensor
        self.__cuda_array_interface__ = {**tensor.__cuda_array_interface__, **changes}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


class _Managed(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))


class Handmade:
    """A DLPack producer that describes memory however it is told to: by default, int64 on a CPU."""

    def __init__(self, data, shape, strides=None, major=1, capsule=b"dltensor_versioned", **fields):
        self.name = capsule
        self.sizes = [s if s is None else (ctypes.c_int64 * len(s))(*s) for s in (shape, strides)]
        addresses = [sizes if sizes is None else ctypes.addressof(sizes) for sizes in self.sizes]
        fields = {"device_type": 1, "ndim": len(shape or ()), "bits": 64, "lanes": 1, **fields}
        tensor = _Tensor(data=data, shape=addresses[0], strides=addresses[1], **fields)
        self.managed = _Managed(major=major, tensor=tensor)

    def __dlpack__(self, **options):
        return _new_capsule(ctypes.addressof(self.managed), self.name, None)

    def __dlpack_device__(self):
        return self.managed.tensor.device_type, self.managed.tensor.device_id
