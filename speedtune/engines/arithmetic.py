"""Define Python's operators and a few functions on SIMD vectors. A scalar operand is broadcast to every lane."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, lower_builtin, type_callable

from speedtune.engines.simd import Vector, lanes, spread

LANES = 16

_Emit = Callable[[Any, Any, Any], Any]


def _as_vectors(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    vector = next(kind for kind in kinds if isinstance(kind, Vector))
    like = ir.Constant(context.get_value_type(vector), None)
    return [
        value if isinstance(kind, Vector) else spread(builder, context.cast(builder, value, kind, vector.dtype), like)
        for kind, value in zip(kinds, values, strict=True)
    ]


def _define(function: Any, on_floats: _Emit | None, on_others: _Emit | None, *, compares: bool = False) -> None:
    @type_callable(function)
    def typing(context: Any) -> Any:
        def typer(left: Any, right: Any) -> Any:
            if len(vectors := {each for each in (left, right) if isinstance(each, Vector)}) != 1:
                return None
            return Vector(types.boolean, vectors.pop().count) if compares else vectors.pop()

        return typer

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        is_float = any(isinstance(getattr(kind, "dtype", None), types.Float) for kind in signature.args)
        instruction = on_floats if is_float else on_others
        assert instruction is not None
        return instruction(builder, *_as_vectors(context, builder, signature.args, arguments))

    for kinds in [(Vector, Vector), (Vector, types.Number), (types.Number, Vector)]:
        lower_builtin(function, *kinds)(emit)


def _comparison(sign: str) -> tuple[_Emit, _Emit]:
    return (
        lambda builder, left, right: builder.fcmp_ordered(sign, left, right),
        lambda builder, left, right: builder.icmp_signed(sign, left, right),
    )


def _pick(sign: str) -> _Emit:
    return lambda builder, left, right: builder.select(builder.fcmp_ordered(sign, left, right), left, right)


def least(left: Any, right: Any) -> Any:
    """Return the lane-wise minimum of floats, or `right` where `left` is NaN."""


def most(left: Any, right: Any) -> Any:
    """Return the lane-wise maximum of floats, or `right` where `left` is NaN."""


_BUILDER = ir.IRBuilder
_define(operator.add, _BUILDER.fadd, _BUILDER.add)
_define(operator.sub, _BUILDER.fsub, _BUILDER.sub)
_define(operator.mul, _BUILDER.fmul, _BUILDER.mul)
_define(operator.truediv, _BUILDER.fdiv, None)
_define(operator.and_, None, _BUILDER.and_)
_define(operator.rshift, None, _BUILDER.lshr)
_define(operator.lt, *_comparison("<"), compares=True)
_define(operator.ge, *_comparison(">="), compares=True)
_define(least, _pick("<"), None)
_define(most, _pick(">"), None)


@intrinsic
def where(typing: Any, condition: Any, chosen: Any, other: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(arguments[0], *_as_vectors(context, builder, signature.args[1:], arguments[1:]))

    return (chosen if isinstance(chosen, Vector) else other)(condition, chosen, other), emit


@intrinsic
def floor(typing: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind, name = arguments[0].type, f"llvm.floor.v{vector.count}f{vector.dtype.bitwidth}"
        return builder.call(get_or_insert_function(builder.module, ir.FunctionType(kind, [kind]), name), arguments)

    return vector(vector), emit


def _converter(to: Any, instructions: dict[Any, str]) -> Any:
    @intrinsic
    def convert(typing: Any, vector: Any) -> Any:
        kind = Vector(to, vector.count)

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instructions[vector.dtype])(arguments[0], context.get_value_type(kind))

        return kind(vector), emit

    return convert


floats = _converter(types.float32, {types.uint8: "uitofp", types.int32: "sitofp", types.float64: "fptrunc"})
doubles = _converter(types.float64, {types.int32: "sitofp", types.float32: "fpext"})
ints = _converter(types.int32, {types.uint8: "zext", types.float32: "fptosi", types.float64: "fptosi"})
low_bytes = _converter(types.uint8, {types.int32: "trunc"})


@intrinsic
def counting(typing: Any) -> Any:
    """Return the vector 0, 1, ..., `LANES` - 1."""
    return Vector(types.int32, LANES)(), lambda *arguments: lanes(range(LANES))
