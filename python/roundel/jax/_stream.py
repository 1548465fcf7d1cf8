"""One compiled loop over a Python iterable."""

import atexit
import functools
import itertools
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar, final

import jax
import numpy as np
from jax import Array, lax

from roundel import (
    CancelledError,
    Error,
    Infeed,
    InvalidArgumentError,
    MismatchError,
    Outfeed,
)
from roundel.jax import _collectives, _feeds, _ffi

State = TypeVar("State")

# A feed holds this many bytes or this many items, whichever is more: enough that neither side
# waits for each item, and few enough that they are still in the cache when they are read.
_BUDGET_BYTES = 1 << 20
_BUDGET_ITEMS = 4
# More than a feed adds to each array for alignment and to describe it.
_LEAF_OVERHEAD = 1024

_SOURCE_FAILED = "the stream's iterable raised "

_running: "set[_Run]" = set()


def stream(
    step: Callable[[State, Any], tuple[State, Any]],
    state: State,
    items: Iterable[Any],
    /,
    *,
    stacked: bool = False,
    budget: int | None = None,
    timeout: float | None = None,
) -> "Stream[State]":
    """Starts `state, output = step(state, item)` for each of `items`, as one compiled loop.

    It is `jax.lax.scan` for an iterable of any length. The first item fixes the shapes, and a
    thread reads the others. If `stacked`, each element of `items` is any number of items along its
    first axis. `budget` bounds the bytes queued in each direction, and `timeout` the loop's wait
    for each item.
    """
    items = iter(items)
    try:
        first = next(items)
    except StopIteration:
        return Stream._of(None, state)
    shapes, structure = jax.tree.flatten(jax.tree.map(_feeds.describe, first))
    if stacked:
        if not shapes or any(shape.ndim == 0 for shape in shapes):
            raise InvalidArgumentError("stacked items need arrays with a first axis")
        shapes = [
            jax.ShapeDtypeStruct(shape.shape[1:], shape.dtype) for shape in shapes
        ]

    # Compiling here gives this thread the errors, and the program this thread's configuration.
    state = jax.device_put(state)
    ports = np.zeros(2, np.uint32)
    traced = _loop.trace(step, structure, tuple(shapes), timeout, state, ports)
    program = traced.lower().compile()
    if _collectives.ORDERED in traced.jaxpr.effects:
        # JAX orders collectives within a thread, and the loop has its own.
        jax.effects_barrier()

    outputs = traced.out_info[1]
    run = _Run(
        Infeed(budget=_budget(shapes) if budget is None else budget),
        Outfeed(budget=_budget(outputs) if budget is None else budget),
        jax.tree.structure(outputs),
    )
    prepare = _preparation(first)
    items = itertools.chain([first], items)
    run.start(
        program, state, items if prepare is None else map(prepare, items), stacked
    )
    return Stream._of(run, state)


@final
class Stream(Generic[State]):
    """A running loop, from `stream`. Iterating gives each step's output, as NumPy arrays.

    The loop pauses while too many outputs are unread. It stops if the stream is closed or dropped.
    """

    _run: "_Run | None"
    _state: State | None

    def __init__(self) -> None:
        raise TypeError("a Stream is made by roundel.jax.stream")

    @classmethod
    def _of(cls, run: "_Run | None", state: State) -> "Stream[State]":
        self = cls.__new__(cls)
        self._run = run
        # A run has the final state, so the first need not be kept.
        self._state = state if run is None else None
        if run is not None:
            weakref.finalize(self, run.cancel).atexit = False
        return self

    def __iter__(self) -> Iterator[Any]:
        run = self._run
        if run is None:
            return
        is_plain = _feeds.is_plain(run.structure)
        try:
            for output in run.outfeed:
                yield output if is_plain else run.structure.unflatten(output)
        except Error as error:
            cause = run.cause(error)
            raise cause from cause.__cause__
        except KeyboardInterrupt:
            run.cancel()
            raise

    def result(self) -> State:
        """Waits for the loop to end, discarding unread outputs, and gives the final state."""
        for _ in self:
            pass
        state: Any = self._state if self._run is None else self._run.result()
        return state  # type: ignore[no-any-return]

    def close(self) -> None:
        """Stops the loop after its present step, unless it has ended."""
        if self._run is not None:
            self._run.stop()

    def __enter__(self) -> "Stream[State]":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"<roundel.jax.Stream, {'running' if self._run in _running else 'ended'}>"
        )


class _Run:
    """The feeds and threads of a stream. Those threads do not keep the `Stream` alive."""

    def __init__(self, infeed: Infeed, outfeed: Outfeed, structure: Any) -> None:
        self.infeed = infeed
        self.outfeed = outfeed
        self.structure = structure
        self._state: Any = None
        self._source_error: BaseException | None = None
        self._ended = threading.Event()

    def start(
        self, program: Any, state: Any, items: Iterator[Any], stacked: bool
    ) -> None:
        _running.add(self)
        for work, arguments in [
            (self._execute, (program, state)),
            (self._load, (items, stacked)),
        ]:
            threading.Thread(
                target=work, args=arguments, name="roundel-stream", daemon=True
            ).start()

    def _load(self, items: Iterator[Any], stacked: bool) -> None:
        push = self.infeed.push_stacked if stacked else self.infeed.push
        try:
            for item in items:
                push(item)
        except BaseException as error:  # noqa: BLE001 - the reader raises it
            if self.infeed.closed:
                return
            self._source_error = error
            # The feed would keep the exception, whose traceback would keep the feed.
            self.infeed.close(Error(_SOURCE_FAILED + repr(error)))
        else:
            self.infeed.close()

    def _execute(self, program: Any, state: Any) -> None:
        try:
            ports = _ffi.handle([self.infeed, self.outfeed])
            # JAX would start the loop on a thread of its own if an argument were not ready.
            jax.block_until_ready(state)
            self._state, _ = jax.block_until_ready(program(state, ports))
        except BaseException as error:  # noqa: BLE001 - the reader raises it
            self._end(Error(f"the loop failed: {error}"))
        else:
            self.outfeed.close()
        finally:
            _running.discard(self)
            self._ended.set()

    def cause(self, error: Error) -> BaseException:
        """What to raise for the outfeed's `error`: the iterable's own exception, if that began it."""
        source = self._source_error
        return source if source is not None and _SOURCE_FAILED in str(error) else error

    def result(self) -> Any:
        self._ended.wait()
        return self._state

    def cancel(self) -> None:
        self._end(CancelledError("the stream was closed"))

    def _end(self, cause: Error) -> None:
        self.outfeed.close(cause)
        self.infeed.close(cause)

    def stop(self) -> None:
        self.cancel()
        if self in _running:
            self._ended.wait()


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _loop(
    step: Any,
    structure: Any,
    shapes: Any,
    timeout: float | None,
    state: Any,
    ports: Array,
) -> tuple[Any, Any]:
    """Gives the final state, and zeros shaped as an output."""
    like, source, sink = structure.unflatten(shapes), ports[0], ports[1]
    output_like = None
    # JAX runs a program with a callback on the calling thread. Any other holds one of JAX's own,
    # which are as few as the cores, and which the iterable and the reader may need.
    jax.debug.callback(lambda: None)

    def body(carry: Any) -> Any:
        nonlocal output_like
        state, item, _, order = carry
        returned = step(state, item)
        if not (isinstance(returned, tuple) and len(returned) == 2):
            raise TypeError(
                "step must return (state, output), where output may be None"
            )
        state, output = returned
        output_like = jax.tree.map(_feeds.describe, output)
        order = _feeds.outfeed(order, sink, output)
        # With the step done, the next item can go straight into this one's memory.
        order = _feeds.after(order, state)
        return state, *_feeds.infeed_or_end(order, source, like, timeout=timeout)

    first = _feeds.infeed_or_end(_feeds.order(ports), source, like, timeout=timeout)
    state, *_ = lax.while_loop(lambda carry: ~carry[2], body, (state, *first))
    return state, jax.tree.map(
        lambda it: jax.numpy.zeros(it.shape, it.dtype), output_like
    )


def _budget(tree: Any) -> int:
    sizes = [
        math.prod(it.shape) * it.dtype.itemsize + _LEAF_OVERHEAD
        for it in jax.tree.leaves(tree)
    ]
    return max(_BUDGET_BYTES, _BUDGET_ITEMS * sum(sizes))


def _preparation(first: Any) -> Callable[[Any], Any] | None:
    """What has to be done to items like `first` before they are pushed, if anything."""
    structure: Any
    leaves, structure = jax.tree.flatten(first)
    given = [
        leaf.dtype if hasattr(leaf, "dtype") else np.asarray(leaf).dtype
        for leaf in leaves
    ]
    # As for an argument of `jit`, 64-bit types are narrowed unless they are enabled.
    narrower = {it: jax.dtypes.canonicalize_dtype(it) for it in given}
    narrower = {wide: narrow for wide, narrow in narrower.items() if wide != narrow}
    is_plain = _feeds.is_plain(structure)
    if is_plain and not narrower:
        return None

    def narrow(leaf: Any) -> Any:
        return np.asarray(leaf, narrower.get(np.asarray(leaf).dtype))

    def prepare(item: Any) -> Any:
        leaves, found = jax.tree.flatten(item)
        if structure != found:
            raise MismatchError(
                f"the first item was a {structure}, but another is a {found}"
            )
        leaves = [narrow(leaf) for leaf in leaves]
        return structure.unflatten(leaves) if is_plain else leaves

    return prepare


@atexit.register
def _stop_all() -> None:
    """A thread that is inside JAX must not outlive the interpreter."""
    for run in list(_running):
        run.stop()


# A forked child has none of the threads whose ends it would wait for.
os.register_at_fork(after_in_child=_running.clear)
