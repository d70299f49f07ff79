"""Vectorized exp and log, accurate to a few ULPs. LLVM would call libm once per lane."""

from collections.abc import Callable
from math import factorial, log, sqrt
from typing import NamedTuple

from llvmlite import ir
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from gpu_anomaly.kernels.numba.simd import (
    IrValues,
    JitFunction,
    Overload,
    SimdVector,
    call_llvm_intrinsic,
)


class _FloatFormat(NamedTuple):
    fraction_bits: int
    bias: int
    exp_terms: int
    log_terms: int


_FLOAT_FORMATS = {32: _FloatFormat(23, 127, 8, 4), 64: _FloatFormat(52, 1023, 13, 10)}


class _MathEmitter:
    """Emits LLVM instructions for one vector type."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value, bits: int) -> None:
        self.builder = builder
        self.float_type = value.type
        self.format = _FLOAT_FORMATS[bits]
        self.integer_type = ir.VectorType(ir.IntType(bits), value.type.count)
        self.shift = ir.Constant(self.integer_type, [self.format.fraction_bits] * value.type.count)
        self.rounding_bias = 2.0**self.format.fraction_bits + self.format.bias
        """Adding this rounds to an integer n and leaves the exponent of 2^n in the low bits."""

    def emit_constant(self, value: float) -> ir.Value:
        return ir.Constant(self.float_type, [value] * self.float_type.count)

    def emit_fma(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return call_llvm_intrinsic(self.builder, "fmuladd", [a, b, c])

    def emit_polynomial(self, x: ir.Value, coefficients: list[float]) -> ir.Value:
        result = self.emit_constant(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = self.emit_fma(result, x, self.emit_constant(coefficient))
        return result

    def emit_power_of_two(self, rounded: ir.Value) -> ir.Value:
        bits = self.builder.shl(self.builder.bitcast(rounded, self.integer_type), self.shift)
        return self.builder.bitcast(bits, self.float_type)

    def emit_exp(self, x: ir.Value) -> ir.Value:
        builder = self.builder
        rounding_bias = self.emit_constant(self.rounding_bias)
        rounded = self.emit_fma(x, self.emit_constant(1 / log(2)), rounding_bias)
        remainder = self.emit_fma(
            builder.fsub(rounded, rounding_bias), self.emit_constant(-log(2)), x
        )
        series = self.emit_polynomial(
            remainder, [1 / factorial(i) for i in range(self.format.exp_terms)]
        )
        return builder.fmul(series, self.emit_power_of_two(rounded))

    def emit_log(self, x: ir.Value) -> ir.Value:
        builder = self.builder
        rounding_bias = self.emit_constant(self.rounding_bias)
        one = self.emit_constant(1)
        bits = builder.bitcast(builder.fmul(x, self.emit_constant(sqrt(2))), self.integer_type)
        base = builder.bitcast(
            self.emit_constant(2.0**self.format.fraction_bits), self.integer_type
        )
        rounded = builder.bitcast(
            builder.or_(builder.lshr(bits, self.shift), base), self.float_type
        )
        exponent = builder.fsub(rounded, rounding_bias)
        mantissa = builder.fmul(x, self.emit_power_of_two(builder.fsub(rounding_bias, exponent)))
        ratio = builder.fdiv(builder.fsub(mantissa, one), builder.fadd(mantissa, one))
        coefficients = [2 / (2 * i + 1) for i in range(self.format.log_terms)]
        series = builder.fmul(ratio, self.emit_polynomial(builder.fmul(ratio, ratio), coefficients))
        return self.emit_fma(exponent, self.emit_constant(log(2)), series)


def _build_math_intrinsic(emit: Callable[[_MathEmitter, ir.Value], ir.Value]) -> JitFunction:
    def resolve_overload(_: Context, a: SimdVector) -> Overload:
        def codegen(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: IrValues
        ) -> ir.Value:
            return emit(_MathEmitter(builder, arguments[0], a.dtype.bitwidth), arguments[0])

        return a(a), codegen

    return intrinsic(resolve_overload)


vector_exp = _build_math_intrinsic(_MathEmitter.emit_exp)
"""Valid for inputs in [-80, 80]."""
vector_log = _build_math_intrinsic(_MathEmitter.emit_log)
"""Valid for inputs in [1e-30, 1e30] in float32, and in [1e-300, 1e300] in float64."""
