import pytest

import roundel


@pytest.fixture
def runtime():
    with roundel.Runtime(cpu_devices=2, workers=2) as runtime:
        yield runtime


@pytest.fixture
def device(runtime):
    return runtime.devices[0]


@pytest.fixture
def gate(runtime):
    """A cell that holds steps back until the test, or its end, resolves it."""
    cell = roundel.Cell()
    yield cell
    if not cell.done():
        cell.set_result(None)
