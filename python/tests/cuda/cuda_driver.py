"""The CUDA driver and DLPack through ctypes, as another library would use them."""

import contextlib
import ctypes
import functools
import os
from ctypes import byref, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from pathlib import Path

import pytest

IS_STAND_IN = "CUDA_STAND_IN" in os.environ
LIBRARY = ctypes.CDLL("libcuda.so.1")
PTX = Path(__file__).parents[3] / "crates/roundel/tests/device/kernels.ptx"


def call(name, *arguments):
    assert getattr(LIBRARY, name)(*arguments) == 0, name


def create(name, *arguments):
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle


def command(text):
    """Steers the stand-in."""
    if not IS_STAND_IN:
        pytest.skip("only the stand-in can do this")
    return LIBRARY.cuda_stand_in_command(text.encode())


@contextlib.contextmanager
def holding():
    """Inside this, no stream makes progress."""
    command("hold")
    try:
        yield
    finally:
        command("release")


@functools.cache
def context():
    """That of the first GPU, retained for good."""
    call("cuInit", 0)
    return create("cuDevicePrimaryCtxRetain", 0)


@functools.cache
def kernel():
    context()
    module = create("cuModuleLoadData", PTX.read_bytes())
    return create("cuModuleGetFunction", module, b"add_scaled")


def add_scaled(stream, out, x, factor, count):
    """Queues `out += factor * x` on the first GPU, for two addresses of `uint32`."""
    values = [c_uint64(out), c_uint64(x), c_uint32(factor), c_uint32(count)]
    arguments = (c_void_p * 4)(*map(ctypes.addressof, values))
    sizes = [count // 32 + 1, 1, 1, 32, 1, 1, 0]
    call("cuLaunchKernel", kernel(), *sizes, c_void_p(stream), arguments, None)


class Tensor(ctypes.Structure):
    """`DLManagedTensorVersioned`."""

    _fields_ = (
        ("version", c_uint32 * 2),
        ("manager", c_void_p * 2),
        ("flags", c_uint64),
        ("data", c_uint64),
        ("place", c_int32 * 2),
        ("rank", c_int32),
        ("dtype", c_uint32),
        ("dims", ctypes.POINTER(c_int64)),
    )


def consume(array, **options):
    """The tensor that `array` exports. Dropping it ends the export."""
    capsule = array.__dlpack__(max_version=(1, 1), **options)
    signature = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
    get = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
    tensor = Tensor.from_address(get(capsule, b"dltensor_versioned"))
    tensor.capsule = capsule
    return tensor
