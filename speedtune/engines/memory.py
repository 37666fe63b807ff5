"""Read and write memory by address in compiled code, which then needs nothing from Numba when it runs.

An image is a tuple of its address, width, height, channel count and row stride. Its channels are interleaved.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import raw_memcpy
from numba.extending import intrinsic, register_jitable

from speedtune.engines.simd import Vector, lanes

Image = tuple[int, int, int, int, int]

kernel = register_jitable(error_model="numpy", _nrt=False)
inlined = register_jitable(error_model="numpy", _nrt=False, forceinline=True)


def reader(dtype: Any, count: int | None = None) -> Any:
    """Return `read(address)`, which gives a vector of `count` elements, or one number. Integers come as int64."""
    stored = Vector(dtype, count) if count else dtype
    given = types.int64 if isinstance(stored, types.Integer) else stored

    @intrinsic
    def read(typing: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointer = builder.inttoptr(arguments[0], context.get_value_type(stored).as_pointer())
            return context.cast(builder, builder.load(pointer, align=1), stored, given)

        return given(types.intp), emit

    return read


def writer(dtype: Any = None) -> Any:
    """Return `write(address, value)`, which stores a number as `dtype`, or without a `dtype` any value unconverted."""

    @intrinsic
    def write(typing: Any, address: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            stored = context.cast(builder, arguments[1], value, dtype or value)
            builder.store(stored, builder.inttoptr(arguments[0], stored.type.as_pointer()), align=1)

        return types.void(types.intp, value), emit

    return write


u8, i32, u32, f32, f64 = map(reader, (types.uint8, types.int32, types.uint32, types.float32, types.float64))
u8x4, u8x8, u8x16, u8x32 = (reader(types.uint8, count) for count in (4, 8, 16, 32))
i32x1, i32x8, f32x32 = reader(types.int32, 1), reader(types.int32, 8), reader(types.float32, 32)
put, put_u8, put_i32, put_f32 = writer(), writer(types.uint8), writer(types.int32), writer(types.float32)


@intrinsic
def copy(typing: Any, target: Any, source: Any, count: Any) -> Any:
    """Copy bytes between two places that do not overlap."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        places = [builder.inttoptr(address, ir.IntType(8).as_pointer()) for address in arguments[:2]]
        raw_memcpy(builder, *places, arguments[2], 1)

    return types.void(types.intp, types.intp, types.intp), emit


def narrower(bits: int) -> Any:
    """Return `narrow(vector)`, which shifts integers right by `bits` and clips them to bytes."""

    @intrinsic
    def narrow(typing: Any, vector: Any) -> Any:
        kind = Vector(types.uint8, vector.count)

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            whole = builder.ashr(arguments[0], lanes([bits] * vector.count))
            for beyond, limit in (("<", lanes([0] * vector.count)), (">", lanes([255] * vector.count))):
                whole = builder.select(builder.icmp_signed(beyond, whole, limit), limit, whole)
            return builder.trunc(whole, context.get_value_type(kind))

        return kind(vector), emit

    return narrow


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    """Add up the lanes of an integer vector, or count the true lanes of a comparison."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if vector.dtype == types.boolean:
            return builder.zext(builder.ctpop(builder.bitcast(arguments[0], ir.IntType(vector.count))), ir.IntType(64))
        result = ir.IntType(64)(0)
        for lane in range(vector.count):
            element = builder.extract_element(arguments[0], ir.IntType(32)(lane))
            result = builder.add(result, builder.sext(element, ir.IntType(64)))
        return result

    return types.int64(vector), emit


@intrinsic
def fused(typing: Any, left: Any, right: Any, addend: Any) -> Any:
    """Compute `left * right + addend` in float32, with one rounding."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fma(*arguments)

    return types.float32(types.float32, types.float32, types.float32), emit


@inlined
def clamp(value: int, low: int, high: int) -> int:
    return min(max(value, low), high)


@inlined
def put_pixel(address: int, pixel: int, channels: int) -> None:
    """Write one pixel. For RGB this also overwrites the next byte, so rows must be written from left to right."""
    if channels == 1:
        put_u8(address, pixel)
    else:
        put_i32(address, pixel)
