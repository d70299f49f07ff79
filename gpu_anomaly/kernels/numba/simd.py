"""Explicit SIMD intrinsics for Numba, whose auto-vectorizer cannot keep accumulators in registers.

A vector is an LLVM vector of `VECTOR_BYTES` bytes, which LLVM lowers to the CPU's instruction set.
Memory operations take a C-contiguous array and a flat element offset, and do not check bounds.
Arithmetic also accepts scalars and rounds identically, so vector and scalar code give bitwise equal
results.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, models, register_model
from numpy.typing import DTypeLike

from gpu_anomaly.kernels.numba.caching import enable_disk_cache

type JitFunction = Callable[..., Any]
"""A function compiled by Numba. Its arguments are type-checked by Numba, not by mypy."""
type IrValues = Sequence[ir.Value]
type BinaryEmitter = Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]
type Overload = tuple[Signature, Callable[..., ir.Value]]
"""The signature and code generator that an intrinsic returns for its argument types.

Kernels call the intrinsic with values of those types, and omit the typing context argument.
"""


def _has_avx512() -> bool:
    """Return whether AVX-512 is among the CPU features that Numba targets and keys its cache by."""
    features = numba.config.CPU_FEATURES
    if features is None and numba.config.ENABLE_AVX:
        with suppress(RuntimeError):  # Not supported by LLVM on every platform.
            features = binding.get_host_cpu_features().flatten()
    return "+avx512f" in (features or "")


VECTOR_BYTES = 64 if _has_avx512() else 32


def kernel(function: Callable[..., object]) -> JitFunction:
    """JIT-compile a function that is called from Python, and cache its machine code on disk."""
    # fastmath would remove NaN checks and reorder sums. parallel can abort under Dask.
    return enable_disk_cache(numba.njit(function, nogil=True, error_model="numpy"))


# Inlined functions do not allocate, so they can skip reference counting, which costs one atomic
# operation per array.
inline_kernel = numba.njit(
    error_model="numpy", forceinline=True, _nrt=False, no_cpython_wrapper=True
)

_INT32 = ir.IntType(32)


def count_dtype_lanes(dtype: DTypeLike) -> int:
    return VECTOR_BYTES // np.dtype(dtype).itemsize


def allocate_aligned(count: int, dtype: DTypeLike) -> np.ndarray:
    """Return an uninitialized array of `count` elements, aligned to `VECTOR_BYTES`."""
    size = count * np.dtype(dtype).itemsize
    memory = np.empty(size + VECTOR_BYTES, np.uint8)
    start = -memory.ctypes.data % VECTOR_BYTES
    return memory[start : start + size].view(dtype)


def copy_aligned(values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Return a flat copy of `values`, aligned to `VECTOR_BYTES`."""
    result = allocate_aligned(values.size, dtype)
    result.reshape(values.shape)[...] = values
    return result


class SimdVector(types.Type):
    """The Numba type of a float32 or float64 vector."""

    def __init__(self, dtype: types.Float) -> None:
        self.dtype = dtype
        self.lanes = 8 * VECTOR_BYTES // dtype.bitwidth
        super().__init__(f"SimdVector({dtype})")


@register_model(SimdVector)
class _SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: SimdVector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _emit_address(
    context: BaseContext,
    builder: ir.IRBuilder,
    array_type: types.Array,
    array: ir.Value,
    offset: ir.Value,
    pointee_type: ir.Type,
) -> ir.Value:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), pointee_type.as_pointer())


def _emit_shuffle(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, indices: list[int]) -> ir.Value:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_INT32, len(indices)), indices))


def call_llvm_intrinsic(builder: ir.IRBuilder, name: str, operands: IrValues) -> ir.Value:
    """Emit a call to the LLVM intrinsic `name`, overloaded for the type of `operands`."""
    value_type = operands[0].type
    if isinstance(value_type, ir.VectorType):
        suffix = f"v{value_type.count}{value_type.element.intrinsic_name}"
    else:
        suffix = value_type.intrinsic_name
    signature = ir.FunctionType(value_type, [value_type] * len(operands))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{suffix}")
    return builder.call(function, operands)


@intrinsic
def count_lanes(_: Context, array: types.Array) -> Overload:
    """Return the number of lanes for the dtype of `array`, as a compile-time constant."""
    count = SimdVector(array.dtype).lanes
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, count)


@kernel
def allocate_vectors(count: int, like: np.ndarray) -> np.ndarray:
    """Return aligned zeros for at least `count` vectors, with the dtype of `like`."""
    memory = np.zeros((count + 1) * count_lanes(like), like.dtype)
    return memory[-np.intp(memory.ctypes.data) % VECTOR_BYTES // memory.itemsize :]


@intrinsic
def load(_: Context, array: types.Array, offset: types.Integer) -> Overload:
    """Load the vector that starts at the flat `offset`."""

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: IrValues
    ) -> ir.Value:
        value_type = context.get_value_type(signature.return_type)
        return builder.load(
            _emit_address(context, builder, array, arguments[0], arguments[1], value_type), align=4
        )

    return SimdVector(array.dtype)(array, types.intp), codegen


@intrinsic
def load_float64(_: Context, array: types.Array, offset: types.Integer) -> Overload:
    """Load a float64 vector from a float32 or float64 array."""
    vector = SimdVector(types.float64)

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: IrValues
    ) -> ir.Value:
        value_type = ir.VectorType(context.get_value_type(array.dtype), vector.lanes)
        source = _emit_address(context, builder, array, arguments[0], arguments[1], value_type)
        return builder.fpext(builder.load(source, align=4), context.get_value_type(vector))

    return vector(array, types.intp), codegen


@intrinsic
def load_scalar(_: Context, array: types.Array, offset: types.Integer) -> Overload:
    """Load one element, without the negative-index check of ordinary subscripting."""

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: IrValues
    ) -> ir.Value:
        value_type = context.get_value_type(array.dtype)
        return builder.load(
            _emit_address(context, builder, array, arguments[0], arguments[1], value_type)
        )

    return array.dtype(array, types.intp), codegen


@intrinsic
def prefetch(_: Context, array: types.Array, offset: types.Integer) -> Overload:
    """Prefetch the element at `offset` into the CPU cache. `offset` may be out of bounds."""

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: IrValues
    ) -> ir.Value:
        pointer = _emit_address(context, builder, array, arguments[0], arguments[1], ir.IntType(8))
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [pointer, _INT32(0), _INT32(3), _INT32(1)])
        return context.get_dummy_value()

    return types.none(array, types.intp), codegen


@intrinsic
def store(_: Context, array: types.Array, offset: types.Integer, value: types.Type) -> Overload:
    """Store a vector at the flat `offset`."""

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: IrValues
    ) -> ir.Value:
        pointer = _emit_address(
            context, builder, array, arguments[0], arguments[1], arguments[2].type
        )
        builder.store(arguments[2], pointer, align=4)
        return context.get_dummy_value()

    return types.none(array, types.intp, SimdVector(array.dtype)), codegen


@intrinsic
def splat(_: Context, like: types.Array, value: types.Type) -> Overload:
    """Broadcast `value` to every lane of a vector with the dtype of the array `like`."""

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: IrValues
    ) -> ir.Value:
        empty = ir.Constant(context.get_value_type(signature.return_type), ir.Undefined)
        first = builder.insert_element(empty, arguments[1], _INT32(0))
        return _emit_shuffle(builder, first, empty, [0] * empty.type.count)

    return SimdVector(like.dtype)(like, like.dtype), codegen


def _build_unary_intrinsic(name: str) -> JitFunction:
    def resolve_overload(_: Context, a: types.Type) -> Overload:
        return a(a), lambda _, builder, __, arguments: call_llvm_intrinsic(builder, name, arguments)

    return intrinsic(resolve_overload)


def _build_binary_intrinsic(emit: BinaryEmitter) -> JitFunction:
    def resolve_overload(_: Context, a: types.Type, b: types.Type) -> Overload:
        return a(a, a), lambda _, builder, __, arguments: emit(builder, *arguments)

    return intrinsic(resolve_overload)


def _emit_maximum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_minimum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


sqrt = _build_unary_intrinsic("sqrt")
floor = _build_unary_intrinsic("floor")
absolute = _build_unary_intrinsic("fabs")
add = _build_binary_intrinsic(lambda builder, a, b: builder.fadd(a, b))
sub = _build_binary_intrinsic(lambda builder, a, b: builder.fsub(a, b))
multiply = _build_binary_intrinsic(lambda builder, a, b: builder.fmul(a, b))
divide = _build_binary_intrinsic(lambda builder, a, b: builder.fdiv(a, b))
# These three return the second operand if the first is NaN.
minimum = _build_binary_intrinsic(_emit_minimum)
maximum = _build_binary_intrinsic(_emit_maximum)
replace_nan = _build_binary_intrinsic(
    lambda builder, a, b: builder.select(builder.fcmp_ordered("==", a, a), a, b)
)


@intrinsic
def fma(_: Context, a: types.Type, b: types.Type, c: types.Type) -> Overload:
    """Return a * b + c, fused if the CPU supports it."""
    return a(a, a, a), lambda _, builder, __, arguments: call_llvm_intrinsic(
        builder, "fmuladd", arguments
    )


@intrinsic
def unfused_mul_add(_: Context, a: types.Type, b: types.Type, c: types.Type) -> Overload:
    """Return a * b + c with two roundings, as in NumPy, so distances match the portable kernels."""

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: IrValues
    ) -> ir.Value:
        return builder.fadd(builder.fmul(*arguments[:2]), arguments[2])

    return a(a, a, a), codegen


def _build_comparison_intrinsic(operator: str) -> JitFunction:
    """Build an intrinsic that returns a bit mask of the lanes in which `operator` holds."""

    def resolve_overload(_: Context, a: types.Type, b: types.Type) -> Overload:
        def codegen(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: IrValues
        ) -> ir.Value:
            bits = builder.bitcast(builder.fcmp_ordered(operator, *arguments), ir.IntType(a.lanes))
            return builder.zext(bits, context.get_value_type(types.intp))

        return types.intp(a, a), codegen

    return intrinsic(resolve_overload)


less = _build_comparison_intrinsic("<")
equal = _build_comparison_intrinsic("==")


@intrinsic
def find_lowest_bit(_: Context, bits: types.Integer) -> Overload:
    """Return the index of the lowest set bit. `bits` must be nonzero."""

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: IrValues
    ) -> ir.Value:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return types.intp(types.intp), codegen


def _build_reduction_intrinsic(emit: BinaryEmitter) -> JitFunction:
    """Build an intrinsic that reduces a vector to a scalar by repeated halving."""

    def resolve_overload(_: Context, a: types.Type) -> Overload:
        def codegen(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: IrValues
        ) -> ir.Value:
            value = arguments[0]
            half = a.lanes
            while half := half // 2:
                low, high = (list(range(start, start + half)) for start in (0, half))
                halves = (_emit_shuffle(builder, value, value, indices) for indices in (low, high))
                value = emit(builder, *halves)
            return builder.extract_element(value, _INT32(0))

        return a.dtype(a), codegen

    return intrinsic(resolve_overload)


reduce_max = _build_reduction_intrinsic(_emit_maximum)
reduce_min = _build_reduction_intrinsic(_emit_minimum)
reduce_sum = _build_reduction_intrinsic(lambda builder, a, b: builder.fadd(a, b))


@intrinsic
def sum_strided_lanes(_: Context, a: types.Type, period: types.Integer) -> Overload:
    """In each lane, return the sum of all lanes with the same index modulo `period`.

    `period` must be a power of two.
    """

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: IrValues
    ) -> ir.Value:
        value = arguments[0]
        half = a.lanes
        exit_block = builder.append_basic_block()
        sums = []
        while half := half // 2:
            next_block = builder.append_basic_block()
            sums.append((value, builder.block))
            should_reduce = builder.icmp_signed("<=", arguments[1], arguments[1].type(half))
            builder.cbranch(should_reduce, next_block, exit_block)
            builder.position_at_end(next_block)
            partner_lanes = [lane ^ half for lane in range(a.lanes)]
            value = builder.fadd(value, _emit_shuffle(builder, value, value, partner_lanes))
        sums.append((value, builder.block))
        builder.branch(exit_block)
        builder.position_at_end(exit_block)
        result = builder.phi(value.type)
        for incoming in sums:
            result.add_incoming(*incoming)
        return result

    return a(a, types.intp), codegen


@intrinsic
def store_scalar(
    _: Context, array: types.Array, offset: types.Integer, value: types.Type
) -> Overload:
    """Store one element, without the negative-index check of ordinary subscripting."""

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: IrValues
    ) -> ir.Value:
        pointer = _emit_address(
            context, builder, array, arguments[0], arguments[1], arguments[2].type
        )
        builder.store(arguments[2], pointer)
        return context.get_dummy_value()

    return types.none(array, types.intp, array.dtype), codegen


def _emit_transposed_load(
    context: BaseContext,
    builder: ir.IRBuilder,
    array: types.Array,
    source: ir.Value,
    offsets: list[ir.Value],
) -> ir.Value:
    """Load four elements at each offset, and return four vectors with one lane per offset."""
    quad_type = ir.VectorType(context.get_value_type(array.dtype), 4)
    n_lanes = len(offsets)

    def load_concatenated(quad_offsets: list[ir.Value]) -> ir.Value:
        addresses = (
            _emit_address(context, builder, array, source, offset, quad_type)
            for offset in quad_offsets
        )
        quads = [builder.load(address, align=4) for address in addresses]
        while len(quads) > 1:
            indices = list(range(2 * quads[0].type.count))
            pairs = zip(quads[::2], quads[1::2], strict=True)
            quads = [_emit_shuffle(builder, a, b, indices) for a, b in pairs]
        return quads[0]

    def interleave(a: ir.Value, b: ir.Value, pattern: tuple[int, ...]) -> ir.Value:
        return _emit_shuffle(
            builder, a, b, [group + index for group in range(0, n_lanes, 4) for index in pattern]
        )

    # A 4 x 4 transpose within each group of four lanes.
    a, b, c, d = (load_concatenated(offsets[first::4]) for first in range(4))
    columns = [
        interleave(interleave(a, b, half), interleave(c, d, half), pair)
        for half in ((0, n_lanes, 1, n_lanes + 1), (2, n_lanes + 2, 3, n_lanes + 3))
        for pair in ((0, 1, n_lanes, n_lanes + 1), (2, 3, n_lanes + 2, n_lanes + 3))
    ]
    return context.make_tuple(builder, types.UniTuple(SimdVector(array.dtype), 4), columns)


@intrinsic
def load_columns(
    _: Context, array: types.Array, offset: types.Integer, stride: types.Integer
) -> Overload:
    """Load four adjacent columns of consecutive rows as four vectors, with one lane per row."""
    vector = SimdVector(array.dtype)

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: IrValues
    ) -> ir.Value:
        source, start, row_stride = arguments
        offsets = [
            builder.add(start, builder.mul(row_stride, row_stride.type(row)))
            for row in range(vector.lanes)
        ]
        return _emit_transposed_load(context, builder, array, source, offsets)

    return types.UniTuple(vector, 4)(array, types.intp, types.intp), codegen


@intrinsic
def gather_columns(
    _: Context, array: types.Array, rows: types.Array, first: types.Integer
) -> Overload:
    """Gather `array[rows[first:]]`, which has four columns, as four vectors with a lane per row."""
    vector = SimdVector(array.dtype)

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: IrValues
    ) -> ir.Value:
        source, row_indices, start = arguments
        value_type = context.get_value_type(rows.dtype)
        offsets = []
        for lane in range(vector.lanes):
            position = builder.add(start, start.type(lane))
            row = builder.load(
                _emit_address(context, builder, rows, row_indices, position, value_type)
            )
            offsets.append(builder.mul(builder.sext(row, start.type), start.type(4)))
        return _emit_transposed_load(context, builder, array, source, offsets)

    return types.UniTuple(vector, 4)(array, rows, types.intp), codegen
