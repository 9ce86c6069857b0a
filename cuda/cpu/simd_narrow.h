// The part of simd.h for AVX2, SSE2 and NEON, where a mask is a vector of integers.
#pragma once

struct Mask {
  Ints raw;
};
VL_FN Mask operator>(Vec a, Vec b) { return {a.raw > b.raw}; }
VL_FN Mask operator>=(Vec a, Vec b) { return {a.raw >= b.raw}; }
VL_FN Mask operator==(Vec a, Vec b) { return {a.raw == b.raw}; }
VL_FN Mask operator&(Mask a, Mask b) { return {a.raw & b.raw}; }
VL_FN Vec select(Mask mask, Vec if_true, Vec if_false) {
  return mask.raw ? if_true.raw : if_false.raw;
}
VL_FN Vec approx_reciprocal(Vec a) { return 1.f / a; }

#if defined(__AVX2__)

VL_FN unsigned to_bitmask(Mask mask) { return _mm256_movemask_ps((Floats)mask.raw); }
VL_FN Vec min(Vec a, Vec b) { return _mm256_min_ps(a.raw, b.raw); }
VL_FN Vec max(Vec a, Vec b) { return _mm256_max_ps(a.raw, b.raw); }
VL_FN Vec sqrt(Vec a) { return _mm256_sqrt_ps(a.raw); }
VL_FN Vec floor(Vec a) { return _mm256_floor_ps(a.raw); }

VL_FN Vec load_bytes(const uint8_t* source) {
  return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)source)));
}

VL_FN uint64_t pack_low_bytes(Ints a) {
  const __m256i packed = _mm256_shuffle_epi8((__m256i)a, _mm256_set1_epi32(0x0c080400));
  return _mm_cvtsi128_si64(
      _mm_unpacklo_epi32(_mm256_castsi256_si128(packed), _mm256_extracti128_si256(packed, 1)));
}

VL_FN Quad sum_four_vectors(const Vec* v) {
  const __m256 partial_sums =
      _mm256_hadd_ps(_mm256_hadd_ps(v[0].raw, v[1].raw), _mm256_hadd_ps(v[2].raw, v[3].raw));
  return _mm256_castps256_ps128(partial_sums) + _mm256_extractf128_ps(partial_sums, 1);
}

#else

#if defined(__SSE2__)
VL_FN unsigned to_bitmask(Mask mask) { return _mm_movemask_ps((Floats)mask.raw); }
VL_FN Vec min(Vec a, Vec b) { return _mm_min_ps(a.raw, b.raw); }
VL_FN Vec max(Vec a, Vec b) { return _mm_max_ps(a.raw, b.raw); }
VL_FN Vec sqrt(Vec a) { return _mm_sqrt_ps(a.raw); }
VL_FN Vec floor(Vec a) {
  const Vec truncated = to_float(truncate(a));
  return truncated - select(truncated > a, 1.f, 0.f);
}
#else
VL_FN unsigned to_bitmask(Mask mask) {
  return vaddvq_s32((int32x4_t)(mask.raw & Ints{1, 2, 4, 8}));
}
VL_FN Vec min(Vec a, Vec b) { return (Floats)vminq_f32(a.raw, b.raw); }
VL_FN Vec max(Vec a, Vec b) { return (Floats)vmaxq_f32(a.raw, b.raw); }
VL_FN Vec sqrt(Vec a) { return (Floats)vsqrtq_f32(a.raw); }
VL_FN Vec floor(Vec a) { return (Floats)vrndmq_f32(a.raw); }
#endif

VL_FN Vec load_bytes(const uint8_t* source) {
  return to_float(Ints{source[0], source[1], source[2], source[3]});
}

VL_FN uint64_t pack_low_bytes(Ints a) {
  return uint32_t(a[0] | a[1] << 8 | a[2] << 16) | uint64_t(a[3]) << 24;
}

VL_FN Quad sum_four_vectors(const Vec* v) {
  const auto gather_lane = [&](int i) { return Quad{v[0][i], v[1][i], v[2][i], v[3][i]}; };
  return (gather_lane(0) + gather_lane(1)) + (gather_lane(2) + gather_lane(3));
}

#endif

VL_FN Vec approx_rsqrt(Vec a) { return 1.f / sqrt(a); }
VL_FN Vec get_fractional_part(Vec a) { return a - floor(a); }
// Returns a × 2^floor(x).
VL_FN Vec scale_by_exp2(Vec a, Vec x) { return (Floats)((Ints)a.raw + (truncate(floor(x)) << 23)); }
