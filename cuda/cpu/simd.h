// The CPU's number type: a float vector with the width of the target instruction set.
#pragma once
#include <cmath>
#include <cstdint>
#include <cstring>
#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define VL_FN inline __attribute__((always_inline))
#define VL_UNROLL _Pragma("GCC unroll 16")

namespace vl {

#if defined(__AVX512F__)
constexpr int kLaneCount = 16;
#elif defined(__AVX2__)
constexpr int kLaneCount = 8;
#else
constexpr int kLaneCount = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kLaneCount)));
typedef int32_t Ints __attribute__((vector_size(4 * kLaneCount)));
typedef float Quad __attribute__((vector_size(16)));

struct Vec {
  Floats raw;
  Vec() = default;
  VL_FN Vec(Floats value) : raw(value) {}
  VL_FN Vec(float value) : raw(value - Floats{}) {}
  VL_FN float operator[](int lane) const { return raw[lane]; }
};

VL_FN Vec operator+(Vec a, Vec b) { return a.raw + b.raw; }
VL_FN Vec operator-(Vec a, Vec b) { return a.raw - b.raw; }
VL_FN Vec operator*(Vec a, Vec b) { return a.raw * b.raw; }
VL_FN Vec operator/(Vec a, Vec b) { return a.raw / b.raw; }
VL_FN Vec operator-(Vec a) { return -a.raw; }
VL_FN Vec abs(Vec a) { return (Floats)((Ints)a.raw & 0x7fffffff); }
VL_FN Ints truncate(Vec a) { return __builtin_convertvector(a.raw, Ints); }
VL_FN Vec to_float(Ints a) { return __builtin_convertvector(a, Floats); }

template <class T>
VL_FN T load(const float* source) {
  T value;
  std::memcpy((void*)&value, source, sizeof value);
  return value;
}
VL_FN void store(float* destination, Vec value) {
  // Stored as floats, not through memcpy, so that the compiler can rule out aliasing.
  typedef float Unaligned __attribute__((vector_size(4 * kLaneCount), aligned(4)));
  *(Unaligned*)destination = value.raw;
}

VL_FN Vec get_lane_indices() {
  Floats indices = {};
  VL_UNROLL for (int lane = 0; lane < kLaneCount; ++lane) indices[lane] = lane;
  return indices;
}

#if defined(__AVX512F__)
#include "simd_avx512.h"
#else
#include "simd_narrow.h"
#endif

VL_FN Mask operator<(Vec a, Vec b) { return b > a; }
VL_FN Vec rsqrt(Vec a) { return 1.f / sqrt(a); }
VL_FN float sqrt(float a) { return std::sqrt(a); }
VL_FN float rsqrt(float a) { return 1.f / std::sqrt(a); }
VL_FN float approx_rsqrt(float a) { return rsqrt(a); }

VL_FN float reduce_sum(Vec a) {
  float total = 0;
  VL_UNROLL for (int lane = 0; lane < kLaneCount; ++lane) total += a[lane];
  return total;
}

// The polynomials are fits to 2^f on [0, 1]. This one is undefined below -126, where alpha is
// discarded.
VL_FN Vec approx_exp2(Vec x) {
  const Vec f = get_fractional_part(x);
  return scale_by_exp2(((0.07802452f * f + 0.22606716f) * f + 0.69583354f) * f + 0.99992522f, x);
}

VL_FN Vec exp2(Vec x) {
  x = min(120.f, max(-120.f, x));
  const Vec f = get_fractional_part(x),
            high = (1.8775767e-3f * f + 8.9893397e-3f) * f + 5.5826318e-2f;
  return scale_by_exp2(((high * f + 0.24015361f) * f + 0.69315308f) * f + 0.99999994f, x);
}

VL_FN Vec log2(Vec x) {
  // Split off the exponent, leaving a mantissa within sqrt(2) of 1 for the series of atanh.
  const Ints exponent = ((Ints)x.raw - 0x3f3504f3) >> 23;
  const Vec mantissa = (Floats)((Ints)x.raw - (exponent << 23));
  const Vec s = (mantissa - 1.f) / (mantissa + 1.f), s2 = s * s;
  return to_float(exponent) +
         2.88539008f * s * (1.f + s2 * (1.f / 3 + s2 * (0.2f + s2 * (1.f / 7))));
}

// Denormal numbers are a hundred times slower, and Adam's moments decay into them.
class FlushDenormals {
#if defined(__SSE2__)
  unsigned previous_csr = _mm_getcsr();

 public:
  FlushDenormals() { _mm_setcsr(previous_csr | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(previous_csr); }
#endif
};

}  // namespace vl
