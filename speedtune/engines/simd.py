"""SIMD vectors as values in compiled code. LLVM lowers them to whatever vector instructions the processor has.

Numba's own vectoriser leaves interleaved channels and short rows scalar. The loads and stores in `memory.py` take an
address, need no alignment, and check no bounds.
"""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

_INT = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Vector({dtype}, {count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.count))


def lanes(numbers: Iterable[int]) -> Any:
    numbers = list(numbers)
    return ir.Constant(ir.VectorType(_INT, len(numbers)), numbers)


def spread(builder: Any, value: Any, like: Any) -> Any:
    """Broadcast a scalar to every lane of a vector shaped as `like`. Return a vector unchanged."""
    if isinstance(value.type, ir.VectorType):
        return value
    first = builder.insert_element(ir.Constant(like.type, None), value, _INT(0))
    return builder.shuffle_vector(first, first, lanes([0] * like.type.count))


def shuffler(chosen: Iterable[int]) -> Any:
    """Return `shuffle(vector)`, which picks the `chosen` lanes."""
    picked = list(chosen)

    @intrinsic
    def shuffle(typing: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.shuffle_vector(arguments[0], arguments[0], lanes(picked))

        return Vector(vector.dtype, len(picked))(vector), emit

    return shuffle


def shuffler_of_three(chosen: Iterable[int]) -> Any:
    """Return `shuffle(first, second, third)`, which picks the `chosen` lanes of the three vectors concatenated.

    LLVM moves single bytes for a shuffle of one long vector, so this takes two steps, each a register wide.
    """
    picked = list(chosen)

    @intrinsic
    def shuffle(typing: Any, first: Any, second: Any, third: Any) -> Any:
        count = first.count

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            two = builder.shuffle_vector(*arguments[:2], lanes(lane % (2 * count) for lane in picked))
            last = (place if lane < 2 * count else lane - count for place, lane in enumerate(picked))
            return builder.shuffle_vector(two, arguments[2], lanes(last))

        return first(first, first, first), emit

    return shuffle


@intrinsic
def join(typing: Any, first: Any, second: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.shuffle_vector(*arguments, lanes(range(2 * first.count)))

    return Vector(first.dtype, 2 * first.count)(first, first), emit


@intrinsic
def multiply_add(typing: Any, values: Any, factor: Any, addend: Any) -> Any:
    """Compute `values * factor + addend` in float32, in one instruction where the processor has one."""
    kind = Vector(types.float32, values.count)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        given, times, plus = arguments
        if values.dtype == types.uint8:
            given = builder.uitofp(given, context.get_value_type(kind))
        product = builder.fmul(given, spread(builder, times, given), flags=("contract",))
        return builder.fadd(product, spread(builder, plus, given), flags=("contract",))

    return kind(values, types.float32, kind if isinstance(addend, Vector) else types.float32), emit


@intrinsic
def to_bytes(typing: Any, vector: Any) -> Any:
    """Truncate a vector of floats to integers, and clamp them to uint8."""
    kind = Vector(types.uint8, vector.count)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        whole = builder.fptosi(arguments[0], ir.VectorType(_INT, vector.count))
        for beyond, limit in (("<", lanes([0] * vector.count)), (">", lanes([255] * vector.count))):
            whole = builder.select(builder.icmp_signed(beyond, whole, limit), limit, whole)
        return builder.trunc(whole, context.get_value_type(kind))

    return kind(vector), emit
