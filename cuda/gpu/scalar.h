// The GPU's number type is float. Fast maths is on, so each of these is one or two instructions.
#pragma once

#define VL_FN __device__ __forceinline__
#define VL_UNROLL _Pragma("unroll")

namespace vl {

template <class T>
VL_FN T load(const float* source) {
  return *source;
}
VL_FN void store(float* destination, float value) { *destination = value; }

VL_FN float select(bool condition, float if_true, float if_false) {
  return condition ? if_true : if_false;
}
VL_FN int min(int a, int b) { return a < b ? a : b; }
VL_FN int max(int a, int b) { return a > b ? a : b; }
VL_FN float min(float a, float b) { return fminf(a, b); }
VL_FN float max(float a, float b) { return fmaxf(a, b); }
VL_FN float abs(float a) { return fabsf(a); }
VL_FN float sqrt(float a) { return sqrtf(a); }
VL_FN float rsqrt(float a) { return rsqrtf(a); }
VL_FN float exp2(float a) { return exp2f(a); }
VL_FN float log2(float a) { return log2f(a); }
VL_FN float approx_exp2(float a) { return exp2f(a); }
VL_FN float approx_rsqrt(float a) { return rsqrtf(a); }
VL_FN float approx_reciprocal(float a) { return 1.f / a; }

}  // namespace vl
