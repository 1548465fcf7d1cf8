"""Interrupts itself in each way that a main thread can wait for a program, and then exits with one."""

import itertools
import os
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from xla_tools import PATIENCE, SCALAR

import roundel
import roundel.jax as rjax

# An import must leave JAX open to configuration.
jax.config.update("jax_num_cpu_devices", 2)


def once_running(sink, then=lambda: None):
    """Sends SIGINT when the program has begun."""

    def interrupt():
        sink.pop(timeout=PATIENCE)
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGINT)
        then()

    threading.Thread(target=interrupt, daemon=True).start()


def is_interrupted(name, work):
    # As a notebook does before each cell.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        try:
            work()
        except jax.errors.JaxRuntimeError:
            # The program's error may come first.
            time.sleep(0.01)
            raise
    print(name, flush=True)


@jax.jit
def waits(x, source, sink):
    order = rjax.outfeed(rjax.order(), sink, (x @ x).sum())
    return rjax.infeed(order, source, SCALAR)[0]


for size, wait in itertools.product([1, 300], [np.asarray, jax.block_until_ready]):
    source, sink = roundel.Infeed(), roundel.Outfeed()
    once_running(sink)
    arguments = jnp.ones((size, size)), rjax.handle(source), rjax.handle(sink)
    is_interrupted("infeed", lambda: wait(waits(*arguments)))  # noqa: B023
    with pytest.raises(roundel.CancelledError, match="interrupted"):
        sink.pop(timeout=PATIENCE)


@jax.jit
def starts_late(x, steps, source, sink):
    order = rjax.outfeed(rjax.order(), sink, 0)
    x = lax.fori_loop(0, steps, lambda _, x: jnp.sin(x), x + order)
    order += (x.sum() > 1e30).astype(np.uint8)
    return rjax.infeed(order, source, SCALAR, timeout=PATIENCE)[0]


# It computes for longer than the signal takes. JAX runs only the small one on this thread.
for size, steps in [(1, 20_000_000), (300, 400)]:
    source, sink = roundel.Infeed(), roundel.Outfeed()
    once_running(sink)
    arguments = jnp.ones((size, size)), steps, rjax.handle(source), rjax.handle(sink)
    is_interrupted("first use", lambda: np.asarray(starts_late(*arguments)))  # noqa: B023
    with pytest.raises(roundel.CancelledError, match="interrupted"):
        source.pop(timeout=PATIENCE)

# Python has handled all of those, so they are not for a later program.
source, sink = roundel.Infeed(), roundel.Outfeed()
source.push(np.float32(7))
assert waits(jnp.ones((300, 300)), rjax.handle(source), rjax.handle(sink)) == 7


@jax.jit
def never_waits():
    def body(order):
        return rjax.infeed_or_end(order, source, SCALAR)[2]

    return lax.while_loop(
        lambda order: order < 9, body, rjax.outfeed(rjax.order(source), sink, 0)
    )


source, sink = roundel.Infeed(), roundel.Outfeed()
source.close()
once_running(sink)
is_interrupted("busy loop", lambda: np.asarray(never_waits()))

ranks, sink = roundel.Communicator.threads(2), roundel.Outfeed()
once_running(sink)
alone = jax.jit(
    lambda: rjax.all_reduce(
        rjax.outfeed(rjax.order(), sink, 0), ranks[0], ordered=False
    )
)
is_interrupted("collective", lambda: np.asarray(alone()))
with pytest.raises(roundel.CancelledError):
    ranks[1].barrier(timeout=PATIENCE)


def stalls():
    yield 0
    time.sleep(PATIENCE)


outputs = rjax.stream(lambda state, item: (state, item), 0, stalls())
next(iter(outputs))
alarm = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
is_interrupted("stream", lambda: (alarm.start(), outputs.result()))

noted = []
signal.signal(signal.SIGINT, lambda *_: noted.append(True))
source, sink = roundel.Infeed(), roundel.Outfeed()
once_running(sink, then=lambda: (time.sleep(0.2), source.push(np.float32(7))))
assert (waits(jnp.ones((1, 1)), rjax.handle(source), rjax.handle(sink)), noted) == (
    7,
    [True],
)
print("own handler", flush=True)

source, sink = roundel.Infeed(), roundel.Outfeed()
left_waiting = waits(jnp.ones((300, 300)), rjax.handle(source), rjax.handle(sink))
left_running = rjax.stream(lambda state, item: (state, item), 0, itertools.count())
if os.fork() == 0:
    # This is what its exit would do, if JAX let it get that far.
    signal.alarm(int(PATIENCE))
    left_running.close()
    os._exit(0)
assert os.wait()[1] == 0
print("exit", flush=True)
