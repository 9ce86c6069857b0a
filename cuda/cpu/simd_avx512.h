// The part of simd.h that uses AVX-512's mask registers and its own instructions.
#pragma once

struct Mask {
  __mmask16 raw;
};
VL_FN Mask operator>(Vec a, Vec b) { return {_mm512_cmp_ps_mask(a.raw, b.raw, _CMP_GT_OQ)}; }
VL_FN Mask operator>=(Vec a, Vec b) { return {_mm512_cmp_ps_mask(a.raw, b.raw, _CMP_GE_OQ)}; }
VL_FN Mask operator==(Vec a, Vec b) { return {_mm512_cmp_ps_mask(a.raw, b.raw, _CMP_EQ_OQ)}; }
VL_FN Mask operator&(Mask a, Mask b) { return {__mmask16(a.raw & b.raw)}; }
VL_FN unsigned to_bitmask(Mask mask) { return mask.raw; }
VL_FN Vec select(Mask mask, Vec if_true, Vec if_false) {
  return _mm512_mask_mov_ps(if_false.raw, mask.raw, if_true.raw);
}

VL_FN Vec min(Vec a, Vec b) { return _mm512_min_ps(a.raw, b.raw); }
VL_FN Vec max(Vec a, Vec b) { return _mm512_max_ps(a.raw, b.raw); }
VL_FN Vec sqrt(Vec a) { return _mm512_sqrt_ps(a.raw); }
VL_FN Vec approx_rsqrt(Vec a) { return _mm512_rsqrt14_ps(a.raw); }
VL_FN Vec approx_reciprocal(Vec a) { return _mm512_rcp14_ps(a.raw); }
VL_FN Vec get_fractional_part(Vec a) {
  return _mm512_reduce_ps(a.raw, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}
// Returns a × 2^floor(x).
VL_FN Vec scale_by_exp2(Vec a, Vec x) { return _mm512_scalef_ps(a.raw, x.raw); }

VL_FN Vec load_bytes(const uint8_t* source) {
  return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)source)));
}

// Returns the low byte of each of the first eight lanes.
VL_FN uint64_t pack_low_bytes(Ints a) {
  return _mm_cvtsi128_si64(_mm512_cvtepi32_epi8((__m512i)a));
}

// Returns the horizontal sum of each of `v[0]` to `v[3]`.
VL_FN Quad sum_four_vectors(const Vec* v) {
  const __m512 a = v[0].raw, b = v[1].raw, c = v[2].raw, d = v[3].raw;
  const __m512 ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
  const __m512 cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
  const __m512 partial_sums = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
  const __m256 half_sums =
      _mm512_castps512_ps256(partial_sums) + _mm512_extractf32x8_ps(partial_sums, 1);
  return _mm256_castps256_ps128(half_sums) + _mm256_extractf128_ps(half_sums, 1);
}
