"""Collectives between the ranks of a `roundel.Communicator`, as a JAX primitive.

Ranks pair their calls by order alone, and XLA runs independent calls in any order. An ordering
value would not help, since a backward pass has none. So the primitive has one of JAX's ordered
effects, which JAX itself threads through loops, branches and derivatives.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from roundel import Communicator, InvalidArgumentError, UnsupportedError
from roundel.jax import _ffi, _labels

Tree = TypeVar("Tree")

_LINEAR = ("sum", "average")
_REDUCTIONS = (*_LINEAR, "product", "min", "max", "and", "or", "xor")

# JAX has no public way to declare an ordered effect, but gives its own to whoever traces one.
(ORDERED,) = jax.make_jaxpr(lambda: jax.debug.callback(print, ordered=True))().effects
(_TOKEN,) = jax.make_jaxpr(lax.create_token)().out_avals


@dataclasses.dataclass(frozen=True)
class _Call:
    """A collective on one array. Blocks lie along the first axis, one for each rank."""

    kind: str
    op: str
    group: int
    size: int
    timeout: float
    ordered: bool
    # The array's place in its tree, on which the ranks must agree.
    label: str = ""
    # Whether the caller's array matches any shape, whatever axes the blocks add to it.
    flat: bool = False

    def __call__(self, x: Array, **changes: Any) -> Array:
        result: Array = _primitive.bind(x, call=dataclasses.replace(self, **changes))
        return result


def all_reduce(
    x: Tree,
    /,
    comm: Communicator,
    op: str = "sum",
    *,
    timeout: float | None = None,
    ordered: bool = True,
) -> Tree:
    """Gives every rank the element-wise reduction of all ranks' `x`, which may be a pytree.

    `op` is "sum", "average", "product", "min", "max", "and", "or" or "xor". The first two are
    differentiable. `timeout` is in seconds, and replaces the communicator's.

    With `ordered=False` the call counts as a pure function, which JAX dispatches faster but may
    drop, merge or reorder. That is safe if its result is used, and data alone fixes its place
    among the program's collectives.
    """
    call = _describe("all_reduce", op, comm, timeout, ordered)
    return _map(_Call.__call__, call, x)


def all_gather(
    x: Tree,
    /,
    comm: Communicator,
    *,
    axis: int = 0,
    tiled: bool = False,
    timeout: float | None = None,
    ordered: bool = True,
) -> Tree:
    """Gives every rank all ranks' `x`: stacked on a new `axis`, or joined along it if `tiled`."""
    call = _describe("all_gather", "sum", comm, timeout, ordered)

    def gather(call: _Call, leaf: Array) -> Array:
        at = _axis(axis, leaf.ndim + (not tiled))
        stacked = jnp.moveaxis(_along(call, at)(leaf), 0, at)
        return lax.collapse(stacked, at, at + 2) if tiled else stacked

    return _map(gather, call, x)


def reduce_scatter(
    x: Tree,
    /,
    comm: Communicator,
    op: str = "sum",
    *,
    axis: int = 0,
    tiled: bool = False,
    timeout: float | None = None,
    ordered: bool = True,
) -> Tree:
    """Reduces all ranks' `x`, and gives rank r part r of the result along `axis`.

    That axis has one entry for each rank and is removed. If `tiled`, it is divided among them.
    """
    call = _describe("reduce_scatter", op, comm, timeout, ordered)

    def scatter(call: _Call, leaf: Array) -> Array:
        at = _axis(axis, leaf.ndim)
        length = leaf.shape[at]
        if length % call.size if tiled else length != call.size:
            expected = f"a multiple of {call.size}" if tiled else call.size
            raise InvalidArgumentError(
                f"with {call.size} ranks, axis {at} must have a length of {expected}, not {length}"
            )
        if tiled:
            leaf = leaf.reshape(
                *leaf.shape[:at], call.size, length // call.size, *leaf.shape[at + 1 :]
            )
        return _along(call, at)(jnp.moveaxis(leaf, at, 0))

    return _map(scatter, call, x)


def _describe(
    kind: str, op: str, comm: Communicator, timeout: float | None, ordered: bool
) -> _Call:
    if not isinstance(comm, Communicator):
        raise TypeError(f"expected a roundel.Communicator, found {comm!r}")
    if op not in _REDUCTIONS:
        raise InvalidArgumentError(
            f"unknown reduction {op!r}: expected one of {', '.join(_REDUCTIONS)}"
        )
    return _Call(kind, op, _ffi.number(comm), comm.size, _ffi.seconds(timeout), ordered)


def _map(function: Callable[[_Call, Array], Array], call: _Call, tree: Tree) -> Tree:
    leaves, structure = jax.tree.flatten(tree)
    arrays = [jnp.asarray(leaf) for leaf in leaves]
    for array in arrays:
        _ffi.check_dtype(array.dtype)

    def apply(array: Array, label: str) -> Array:
        flat = sum(size > 1 for size in array.shape) <= 1
        return function(dataclasses.replace(call, label=label, flat=flat), array)

    results = map(apply, arrays, _labels.of_leaves(tree))
    result: Tree = jax.tree.unflatten(structure, results)
    return result


def _along(call: _Call, axis: int) -> _Call:
    """Ranks must agree on the axis too. Calls outside JAX use the first."""
    if axis == 0:
        return call
    return dataclasses.replace(call, label=f"axis {axis} of {call.label or 'an array'}")


def _axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidArgumentError(f"axis {axis} is out of range for {rank} dimensions")
    return axis % rank


def _abstract(x: Any, *, call: _Call) -> tuple[Any, set[Any]]:
    shape = {
        "all_reduce": x.shape,
        "all_gather": (call.size, *x.shape),
        "reduce_scatter": x.shape[1:],
    }[call.kind]
    result = jax.core.ShapedArray(shape, x.dtype, weak_type=x.weak_type)
    return result, {ORDERED} if call.ordered else set()


@functools.partial(jax.jit, static_argnames="call")
def _eagerly(x: Array, *, call: _Call) -> Array:
    return call(x)


def _run(x: Array, *, call: _Call) -> Any:
    with jax.disable_jit(False):
        return _eagerly(x, call=call)


def _lower(context: mlir.LoweringRuleContext, x: Any, *, call: _Call) -> Sequence[Any]:
    lower = functools.partial(
        jax.ffi.ffi_lowering(_ffi.target("collective"), has_side_effect=True),
        kind=call.kind,
        op=call.op,
        label=call.label,
        flat=np.uint64(call.flat),
        group=np.uint64(call.group),
        timeout=np.float64(call.timeout),
    )
    if not call.ordered:
        return lower(context, x)
    with_tokens = context.replace(
        avals_in=[_TOKEN, *context.avals_in], avals_out=[_TOKEN, *context.avals_out]
    )
    token, result = lower(with_tokens, context.tokens_in.get(ORDERED), x)
    context.set_tokens_out(
        context.tokens_in.update_tokens(mlir.TokenSet({ORDERED: token}))
    )
    return [result]


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, call: _Call
) -> tuple[Array, Array]:
    (x,), (tangent,) = primals, tangents
    if call.op not in _LINEAR:
        raise UnsupportedError(
            f"only a sum or an average can be differentiated, not a {call.op}: use all_gather, "
            "or stop_gradient"
        )
    return call(x), call(ad.instantiate_zeros(tangent))


def _transpose(cotangent: Any, x: Any, *, call: _Call) -> list[Array]:
    # Zeros are sent too, as another rank's cotangent may not be zero.
    cotangent = ad.instantiate_zeros(cotangent)
    if call.kind == "all_reduce":
        return [call(cotangent)]
    if call.kind == "all_gather":
        return [call(cotangent, kind="reduce_scatter")]
    gathered = call(cotangent, kind="all_gather", op="sum")
    return [gathered / call.size if call.op == "average" else gathered]


def _batch(
    operands: Sequence[Array], axes: Sequence[int], *, call: _Call
) -> tuple[Array, int]:
    (x,), (axis,) = operands, axes
    before = int(call.kind == "reduce_scatter")
    return call(jnp.moveaxis(x, axis, before), flat=False), int(
        call.kind == "all_gather"
    )


_primitive = Primitive("roundel_collective")
_primitive.def_impl(_run)
_primitive.def_effectful_abstract_eval(_abstract)
mlir.register_lowering(_primitive, _lower, platform="cpu")
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
