// Refuses the compiler modes that would change results: masks and error checks need infinities and NaN, and the maths
// functions need signed zeros and the rounding of each operation as it is written.
#pragma once

#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__) || \
    defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__) || defined(__NO_SIGNED_ZEROS__)
#error \
    "pullback needs infinities, NaN and exact rounding: compile this file without -ffast-math or its parts: -funsafe-math-optimizations, -fassociative-math, -freciprocal-math, -fno-signed-zeros, -ffinite-math-only"
#elif defined(__clang__) && !defined(__CUDACC__)

// Clang has no macros for the parts of -ffast-math, so these lines do what each of them forbids. Its error quotes the
// line, which names the flags. The marker undoes -isystem, under which the last two would pass in silence.
// clang-format off
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wunknown-warning-option"
#pragma clang diagnostic ignored "-Wignored-pragmas"
#pragma clang diagnostic ignored "-Wgnu-line-marker"
#pragma clang diagnostic error "-Wnan-infinity-disabled"
# 20 __FILE__
#pragma float_control(except, on, push)  // pullback: compile this file without -ffast-math or its parts: -funsafe-math-optimizations, -fassociative-math, -freciprocal-math, -fno-signed-zeros, -fapprox-func
#pragma float_control(pop)
static_assert(__builtin_isnan(0.0F) == 0, "pullback: compile this file without -fno-honor-nans");
static_assert(__builtin_isinf(0.0F) == 0, "pullback: compile this file without -fno-honor-infinities");
#pragma clang diagnostic pop
// clang-format on

#endif
