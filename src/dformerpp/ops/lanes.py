"""Short float32 vectors for Numba kernels, and tuples of them, called tiles.

Numba vectorises only simple inner loops, and never keeps an array in registers. These values are LLVM's own vectors,
which it maps to whatever registers the processor has. Arrays are flat and contiguous, and no index is checked.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

FLOAT, INTEGER = ir.FloatType(), ir.IntType(32)
FLAGS = ("contract", "nsz")  # a product and a sum may become one instruction
# exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, where seven terms of the series are as exact as float32.
EXP_TERMS = [1 / math.factorial(power) for power in range(7, -1, -1)]
LN2_PARTS = (0.693359375, math.log(2) - 0.693359375)
LOWEST_EXPONENT = -60.0  # below it, products would be subnormal numbers, which are slow
CHAINS = 4


class Vector(types.Type):
    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"Vector({count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(FLOAT, kind.count))


class _Emitter:
    """The arguments of one call, and the instructions that can be made of them."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context, self.builder, self.kinds, self.values = context, builder, signature.args, values
        self.result = signature.return_type

    def address(self, array: int, offset: Any = 0) -> Any:
        """Of the element that the argument after `array` indexes, and `offset` more."""
        data = self.context.make_array(self.kinds[array])(self.context, self.builder, self.values[array]).data
        return self.builder.gep(self.builder.gep(data, [self.values[array + 1]]), [INTEGER(offset)])

    def load(self, pointer: Any, count: int) -> Any:
        return self.builder.load(self.builder.bitcast(pointer, ir.VectorType(FLOAT, count).as_pointer()), align=4)

    def store(self, pointer: Any, vector: Any) -> None:
        self.builder.store(vector, self.builder.bitcast(pointer, vector.type.as_pointer()), align=4)

    def spread(self, number: Any, count: int) -> Any:
        number = FLOAT(number) if isinstance(number, float) else number
        blank = ir.Constant(ir.VectorType(number.type, count), None)
        first = self.builder.insert_element(blank, number, INTEGER(0))
        return self.builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(INTEGER, count), None))

    def vector(self, index: int) -> Any:
        """An argument as a vector like the result. A number fills every lane."""
        kind, value = self.kinds[index], self.values[index]
        if isinstance(kind, Vector):
            return value
        return self.spread(self.context.cast(self.builder, value, kind, types.float32), self.result.count)

    def multiply_add(self, first: Any, second: Any, third: Any) -> Any:
        return self.builder.fadd(self.builder.fmul(first, second, flags=FLAGS), third, flags=FLAGS)

    def larger(self, first: Any, second: Any) -> Any:
        """NaN if `second` is."""
        return self.builder.select(self.builder.fcmp_ordered(">", first, second), first, second)

    def call(self, name: str, result: Any, *values: Any, **options: Any) -> Any:
        kind = ir.FunctionType(result, [value.type for value in values])
        function = cgutils.get_or_insert_function(self.builder.module, kind, f"{name}.v{values[-1].type.count}f32")
        return self.builder.call(function, values, **options)

    def rows(self, index: int) -> list[Any]:
        return cgutils.unpack_tuple(self.builder, self.values[index])

    def tile(self, rows: list[Any]) -> Any:
        return self.context.make_tuple(self.builder, self.result, rows)

    def numbers(self, array: int, how_many: int, count: int) -> list[Any]:
        """Consecutive elements, each spread over a vector."""
        return [self.spread(self.builder.load(self.address(array, offset)), count) for offset in range(how_many)]


def _emits(signature: Any, emit: Callable[[_Emitter], Any]) -> tuple[Any, Any]:
    return signature, lambda *call: emit(_Emitter(*call))


_literal = partial(intrinsic, prefer_literal=True)


@_literal()
def full(_: Any, number: Any, count: Any) -> Any:
    return _emits(Vector(count.literal_value)(number, count), lambda e: e.vector(0))


@_literal()
def load(_: Any, array: Any, index: Any, count: Any) -> Any:
    result = Vector(count.literal_value)
    return _emits(result(array, types.intp, count), lambda e: e.load(e.address(0), result.count))


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    return _emits(types.void(array, types.intp, vector), lambda e: e.store(e.address(0), e.values[2]))


@intrinsic
def add_to(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def emit(e: _Emitter) -> None:
        e.store(e.address(0), e.builder.fadd(e.values[2], e.load(e.address(0), vector.count), flags=FLAGS))

    return _emits(types.void(array, types.intp, vector), emit)


@intrinsic
def maximum(_: Any, first: Any, second: Any) -> Any:
    return _emits(first(first, second), lambda e: e.larger(e.vector(0), e.vector(1)))


@intrinsic
def total(_: Any, vector: Any) -> Any:
    def emit(e: _Emitter) -> Any:
        return e.call("llvm.vector.reduce.fadd", FLOAT, FLOAT(-0.0), e.values[0], fastmath=("reassoc",))

    return _emits(types.float32(vector), emit)


@intrinsic
def exp(_: Any, vector: Any) -> Any:
    """For exponents up to about zero."""

    def emit(e: _Emitter) -> Any:
        builder, each = e.builder, partial(e.spread, count=vector.count)
        rest = e.larger(each(LOWEST_EXPONENT), e.values[0])
        twos = e.call("llvm.rint", rest.type, builder.fmul(rest, each(1 / math.log(2))))
        for part in LN2_PARTS:
            rest = e.multiply_add(twos, each(-part), rest)
        series = reduce(lambda so_far, term: e.multiply_add(so_far, rest, term), map(each, EXP_TERMS))
        exponent = builder.add(builder.fptosi(twos, ir.VectorType(INTEGER, vector.count)), each(INTEGER(127)))
        return builder.fmul(series, builder.bitcast(builder.shl(exponent, each(INTEGER(23))), rest.type))

    return _emits(vector(vector), emit)


@_literal()
def load_tile(_: Any, array: Any, index: Any, rows: Any, count: Any) -> Any:
    """`rows` vectors that follow each other."""
    many, width = rows.literal_value, count.literal_value
    signature = types.UniTuple(Vector(width), many)(array, types.intp, rows, count)
    return _emits(signature, lambda e: e.tile([e.load(e.address(0, row * width), width) for row in range(many)]))


@intrinsic
def store_tile(_: Any, array: Any, index: Any, tile: Any) -> Any:
    def emit(e: _Emitter) -> None:
        for number, row in enumerate(e.rows(2)):
            e.store(e.address(0, number * tile.dtype.count), row)

    return _emits(types.void(array, types.intp, tile), emit)


@intrinsic
def combine(_: Any, tile: Any, array: Any, index: Any) -> Any:
    """The sum of tile[n] * array[index + n]."""

    def emit(e: _Emitter) -> Any:
        pairs, add = list(zip(e.rows(0), e.numbers(1, tile.count, tile.dtype.count), strict=True)), e.builder.fadd
        sums = [e.builder.fmul(*pair, flags=FLAGS) for pair in pairs[:CHAINS]]  # one chain would wait for itself
        for number, pair in enumerate(pairs[CHAINS:]):
            sums[number % CHAINS] = e.multiply_add(*pair, sums[number % CHAINS])
        return reduce(add, sums)

    return _emits(tile.dtype(tile, array, types.intp), emit)


@intrinsic
def add_outer(_: Any, tile: Any, vector: Any, array: Any, index: Any) -> Any:
    """The tile of tile[n] + vector * array[index + n]."""

    def emit(e: _Emitter) -> Any:
        pairs = zip(e.rows(0), e.numbers(2, tile.count, vector.count), strict=True)
        return e.tile([e.multiply_add(e.values[1], number, row) for row, number in pairs])

    return _emits(tile(tile, vector, array, types.intp), emit)


def _define(function: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, first: Any, second: Any) -> Any:
        return _emits(
            first(first, second), lambda e: getattr(e.builder, instruction)(e.vector(0), e.vector(1), flags=FLAGS)
        )

    @overload(function)
    def on_vectors(first, second):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        """The second may be a number. Numba wants the same signature twice, so it has no annotations."""
        return (lambda first, second: apply(first, second)) if isinstance(first, Vector) else None


for _pair in (operator.add, "fadd"), (operator.sub, "fsub"), (operator.mul, "fmul"), (operator.truediv, "fdiv"):
    _define(*_pair)
