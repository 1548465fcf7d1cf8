"""Random NumPy strides and DLPack descriptors, from fixed seeds, against NumPy's own reading."""

import ctypes
import math
import random

import numpy as np
import pytest
from core_support import address, assert_same

import roundel

CASES = 1000
# Each with DLPack's code.
TYPES = {np.dtype(it): "iuf??c".index(np.dtype(it).kind) for it in "bBhIqfdD"}
NAME = b"dltensor_versioned"
REFUSALS = (roundel.Error, BufferError)

make_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))


class Descriptor(ctypes.Structure):
    """A `DLManagedTensorVersioned`."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("dims", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class Exporter:
    def __init__(self, descriptor):
        self.descriptor = descriptor

    def __dlpack__(self, **_):
        return make_capsule(ctypes.addressof(self.descriptor), NAME, None)


def random_view(rng, *, aligned):
    """Some bytes, and an array that reaches both of their ends."""
    dtype = rng.choice(list(TYPES))
    dims = [rng.choice([1, 2, 2, 3, 5, 0]) for _ in range(rng.randrange(5))]
    steps = [0, 1, 1, -1, 2, -3, 5, 6, -30]
    strides = [rng.choice(steps) * dtype.itemsize for _ in dims]
    if not aligned:
        strides = [it + rng.choice([0, 0, 1, -3]) for it in strides]
    extents = [max(dim - 1, 0) * it for dim, it in zip(dims, strides, strict=True)]
    # No byte is high enough to make a NaN.
    base = np.arange(sum(map(abs, extents)) + dtype.itemsize) % 113 + 1
    base = base.astype(np.uint8)
    offset = -sum(min(it, 0) for it in extents)
    return base, np.ndarray(dims, dtype, base, offset, strides)


def describe(base, view):
    def words(values):
        return (ctypes.c_int64 * 80)(*values)

    return Descriptor(
        major=1,
        data=address(base),
        byte_offset=address(view) - address(base),
        device=1,
        rank=view.ndim,
        code=TYPES[view.dtype],
        bits=8 * view.itemsize,
        lanes=1,
        dims=words(view.shape),
        strides=words(it // view.itemsize for it in view.strides),
    )


def test_any_strides_are_read_and_written_as_numpy_does(device):
    rng, written = random.Random(1), 0
    [comm] = roundel.Communicator.threads(1)
    for _ in range(CASES):
        base, view = random_view(rng, aligned=False)
        assert_same(device.put(view, copy=None).numpy(), view)

        values = np.arange(view.size).astype(view.dtype).reshape(view.shape)
        before = base.copy()
        try:
            comm.all_reduce(values, out=view)
        except roundel.Error as error:
            assert "share memory" in str(error)
            assert_same(base, before)
            continue
        assert_same(view, values)
        assert np.count_nonzero(base != before) <= view.nbytes
        written += 1
    assert CASES // 4 < written < CASES


def test_any_sound_descriptor_is_read(device):
    rng = random.Random(2)
    for _ in range(CASES):
        base, view = random_view(rng, aligned=True)
        descriptor = describe(base, view)
        if view.flags.c_contiguous and rng.random() < 0.5:
            descriptor.strides = None
        assert_same(device.put(Exporter(descriptor), copy=None).numpy(), view)


def spoil(rng, descriptor, view):
    """Makes it describe what no memory holds. A lie that could be true cannot be caught."""
    axis = rng.randrange(view.ndim)
    match rng.randrange(5):
        case 0:
            descriptor.dims[axis] = rng.choice([-1, -(2**63), -(2**32)])
        case 1:
            descriptor.rank = view.ndim + 2
            descriptor.dims[view.ndim] = descriptor.dims[view.ndim + 1] = 2**32
        case 2:
            descriptor.dims[axis] = rng.choice([3, 4, 2**20])
            descriptor.strides[axis] = rng.choice([2**62, 2**63 - 1, -(2**63)])
        case 3:
            descriptor.data, descriptor.byte_offset, descriptor.strides = None, 0, None
        case _:
            field, values = rng.choice(
                [
                    ("major", [0, 2, 2**32 - 1]),
                    ("device", [0, 2, -1, 13]),
                    ("rank", [-1, 65, 2**31 - 1, -(2**31)]),
                    ("code", [3, 99, 255]),
                    ("bits", [0, 1, 7, 24, 255]),
                    ("lanes", [0, 2, 65535]),
                    ("dims", [None]),
                ]
            )
            setattr(descriptor, field, rng.choice(values))


def test_an_impossible_descriptor_is_refused(device):
    rng = random.Random(3)
    for _ in range(CASES):
        base, view = random_view(rng, aligned=True)
        if view.ndim and math.prod(view.shape):
            descriptor = describe(base, view)
            spoil(rng, descriptor, view)
            with pytest.raises(REFUSALS):
                device.put(Exporter(descriptor))
