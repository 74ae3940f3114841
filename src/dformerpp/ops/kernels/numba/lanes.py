"""Short float32 vectors for Numba kernels, and tuples of them, called tiles.

Numba vectorises only simple inner loops, and never keeps an array in registers. These values are LLVM's own vectors,
which it maps to whatever registers the processor has. Arrays are flat and contiguous, and no index is checked.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from itertools import chain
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
LANES = 16


class Vector(types.Type):
    def __init__(self, count: int) -> None:
        self.count = count
        # LLVM takes a vector of any other length apart, lane by lane, at every branch.
        self.held = 1 << (count - 1).bit_length()
        super().__init__(f"Vector({count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(FLOAT, kind.held))


class _Emitter:
    """The arguments of one call, and the instructions that can be made of them."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context, self.builder, self.kinds, self.values = context, builder, signature.args, values
        self.result = signature.return_type

    def address(self, array: int, offset: Any = 0) -> Any:
        """Of the element that the argument after `array` indexes, and `offset` more."""
        data = self.context.make_array(self.kinds[array])(self.context, self.builder, self.values[array]).data
        return self.builder.gep(self.builder.gep(data, [self.values[array + 1]]), [INTEGER(offset)])

    def load(self, pointer: Any, kind: Vector) -> Any:
        pointer = self.builder.bitcast(pointer, ir.VectorType(FLOAT, kind.count).as_pointer())
        return self.part(self.builder.load(pointer, align=4), kind, 0, kind.held)

    def store(self, pointer: Any, vector: Any, kind: Vector) -> None:
        vector = self.part(vector, kind, 0, kind.count)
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
        return self.spread(self.context.cast(self.builder, value, kind, types.float32), self.result.held)

    def multiply_add(self, first: Any, second: Any, third: Any) -> Any:
        return self.builder.fadd(self.builder.fmul(first, second, flags=FLAGS), third, flags=FLAGS)

    def larger(self, first: Any, second: Any) -> Any:
        """NaN if `second` is."""
        return self.builder.select(self.builder.fcmp_ordered(">", first, second), first, second)

    def call(self, name: str, result: Any, *values: Any, **options: Any) -> Any:
        kind = ir.FunctionType(result, [value.type for value in values])
        function = cgutils.get_or_insert_function(self.builder.module, kind, f"{name}.v{values[-1].type.count}f32")
        return self.builder.call(function, values, **options)

    def pick(self, first: Any, second: Any, lanes: Iterable[int]) -> Any:
        """Some lanes of two vectors that are laid end to end."""
        chosen = list(lanes)
        return self.builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INTEGER, len(chosen)), chosen))

    def part(self, vector: Any, kind: Vector, start: int, count: int) -> Any:
        """Consecutive lanes. Those past the end of `kind` are zero."""
        lanes = (lane if lane < kind.count else vector.type.count for lane in range(start, start + count))
        return self.pick(vector, ir.Constant(vector.type, None), lanes)

    def pieces(self, vector: Any, kind: Vector) -> list[Any]:
        return [self.part(vector, kind, start, LANES) for start in range(0, kind.count, LANES)]

    def unzipped(self, rows: list[Any]) -> tuple[list[Any], list[Any]]:
        """The even lanes of each two rows, and the odd ones."""
        pairs = list(zip(rows[::2], rows[1::2], strict=True))
        even, odd = ([self.pick(*pair, range(start, 2 * LANES, 2)) for pair in pairs] for start in (0, 1))
        return even, odd

    def squared_up(self, rows: Sequence[Any]) -> list[Any]:
        return [*rows, *[ir.Constant(rows[0].type, None)] * (LANES - len(rows))]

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
    return _emits(result(array, types.intp, count), lambda e: e.load(e.address(0), result))


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    return _emits(types.void(array, types.intp, vector), lambda e: e.store(e.address(0), e.values[2], vector))


@intrinsic
def add_to(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def emit(e: _Emitter) -> None:
        e.store(e.address(0), e.builder.fadd(e.values[2], e.load(e.address(0), vector), flags=FLAGS), vector)

    return _emits(types.void(array, types.intp, vector), emit)


@intrinsic
def maximum(_: Any, first: Any, second: Any) -> Any:
    return _emits(first(first, second), lambda e: e.larger(e.vector(0), e.vector(1)))


@intrinsic
def total(_: Any, vector: Any) -> Any:
    def emit(e: _Emitter) -> Any:
        lanes = e.part(e.values[0], vector, 0, vector.count)
        return e.call("llvm.vector.reduce.fadd", FLOAT, FLOAT(-0.0), lanes, fastmath=("reassoc",))

    return _emits(types.float32(vector), emit)


@intrinsic
def exp(_: Any, vector: Any) -> Any:
    """For exponents up to about zero."""

    def emit(e: _Emitter) -> Any:
        builder, each = e.builder, partial(e.spread, count=vector.held)
        rest = e.larger(each(LOWEST_EXPONENT), e.values[0])
        twos = e.call("llvm.rint", rest.type, builder.fmul(rest, each(1 / math.log(2))))
        for part in LN2_PARTS:
            rest = e.multiply_add(twos, each(-part), rest)
        series = reduce(lambda so_far, term: e.multiply_add(so_far, rest, term), map(each, EXP_TERMS))
        exponent = builder.add(builder.fptosi(twos, ir.VectorType(INTEGER, vector.held)), each(INTEGER(127)))
        return builder.fmul(series, builder.bitcast(builder.shl(exponent, each(INTEGER(23))), rest.type))

    return _emits(vector(vector), emit)


@_literal()
def load_tile(_: Any, array: Any, index: Any, rows: Any, count: Any) -> Any:
    """`rows` vectors that follow each other."""
    many, kind = rows.literal_value, Vector(count.literal_value)
    signature = types.UniTuple(kind, many)(array, types.intp, rows, count)
    return _emits(signature, lambda e: e.tile([e.load(e.address(0, row * kind.count), kind) for row in range(many)]))


@_literal()
def load_spaced(_: Any, array: Any, index: Any, step: Any, lowest: Any, highest: Any, count: Any) -> Any:
    """`LANES` vectors that lie `step` apart. Rows outside `lowest` to `highest` are not read: they repeat those."""

    def emit(e: _Emitter) -> Any:
        (step, lowest, highest), builder, rows = e.values[2:5], e.builder, []
        for row in map(step.type, range(LANES)):
            row = builder.select(builder.icmp_signed("<", row, lowest), lowest, row)
            row = builder.select(builder.icmp_signed(">", row, highest), highest, row)
            rows.append(e.load(builder.gep(e.address(0), [builder.mul(row, step)]), e.result.dtype))
        return e.tile(rows)

    return _emits(types.UniTuple(Vector(count.literal_value), LANES)(array, *[types.intp] * 4, count), emit)


@intrinsic
def transposed(_: Any, tile: Any) -> Any:
    """For up to twice `LANES` rows."""

    def emit(e: _Emitter) -> Any:
        rows, halves = [e.pieces(row, tile.dtype) for row in e.rows(0)], []
        for top in range(0, tile.count, LANES):
            columns = []
            for square in map(e.squared_up, zip(*rows[top : top + LANES], strict=True)):
                for _ in range(LANES.bit_length() - 1):
                    square = list(chain(*e.unzipped(square)))
                columns += square
            halves.append(columns[: tile.dtype.count])
        return e.tile([e.pick(*pair, range(e.result.dtype.held)) for pair in zip(halves[0], halves[-1], strict=True)])

    return _emits(types.UniTuple(Vector(tile.count), tile.dtype.count)(tile), emit)


@intrinsic
def dots(_: Any, tile: Any, other: Any) -> Any:
    """Each of up to `LANES` rows times the same row of another tile, or one vector. It is far quicker than `total`."""

    def emit(e: _Emitter) -> Any:
        others = [e.values[1]] * tile.count if isinstance(other, Vector) else e.rows(1)
        add, multiply = (partial(each, flags=FLAGS) for each in (e.builder.fadd, e.builder.fmul))
        sums = e.squared_up([reduce(add, e.pieces(each, tile.dtype)) for each in map(multiply, e.rows(0), others)])
        while len(sums) > 1:
            sums = list(map(add, *e.unzipped(sums)))
        return e.part(sums[0], e.result, 0, e.result.held)

    return _emits(Vector(tile.count)(tile, other), emit)


@intrinsic
def store_tile(_: Any, array: Any, index: Any, tile: Any) -> Any:
    def emit(e: _Emitter) -> None:
        for number, row in enumerate(e.rows(2)):
            e.store(e.address(0, number * tile.dtype.count), row, tile.dtype)

    return _emits(types.void(array, types.intp, tile), emit)


@intrinsic
def combine(_: Any, tile: Any, array: Any, index: Any) -> Any:
    """The sum of tile[n] * array[index + n]."""

    def emit(e: _Emitter) -> Any:
        pairs, add = list(zip(e.rows(0), e.numbers(1, tile.count, tile.dtype.held), strict=True)), e.builder.fadd
        sums = [e.builder.fmul(*pair, flags=FLAGS) for pair in pairs[:CHAINS]]  # one chain would wait for itself
        for number, pair in enumerate(pairs[CHAINS:]):
            sums[number % CHAINS] = e.multiply_add(*pair, sums[number % CHAINS])
        return reduce(add, sums)

    return _emits(tile.dtype(tile, array, types.intp), emit)


@intrinsic
def add_outer(_: Any, tile: Any, vector: Any, array: Any, index: Any) -> Any:
    """The tile of tile[n] + vector * array[index + n]."""

    def emit(e: _Emitter) -> Any:
        pairs = zip(e.rows(0), e.numbers(2, tile.count, vector.held), strict=True)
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
