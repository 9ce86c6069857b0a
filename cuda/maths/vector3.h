// Three-vectors of any number type.
#pragma once

namespace vl {

template <class T>
struct Vec3 {
  T x, y, z;
};

template <class T>
VL_FN Vec3<T> operator+(const Vec3<T>& a, const Vec3<T>& b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z};
}

template <class T>
VL_FN Vec3<T> operator-(const Vec3<T>& a, const Vec3<T>& b) {
  return {a.x - b.x, a.y - b.y, a.z - b.z};
}

template <class T>
VL_FN Vec3<T> operator*(const Vec3<T>& a, T factor) {
  return {a.x * factor, a.y * factor, a.z * factor};
}

template <class T>
VL_FN T dot(const Vec3<T>& a, const Vec3<T>& b) {
  return a.x * b.x + a.y * b.y + a.z * b.z;
}

template <class T>
VL_FN Vec3<T> cross(const Vec3<T>& a, const Vec3<T>& b) {
  return {a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x};
}

template <class T>
VL_FN Vec3<T> broadcast_vector(const float (&v)[3]) {
  return {T(v[0]), T(v[1]), T(v[2])};
}

template <class T>
VL_FN Vec3<T> rotate_vector(const float (&r)[3][3], const Vec3<T>& v) {
  return {dot(broadcast_vector<T>(r[0]), v), dot(broadcast_vector<T>(r[1]), v),
          dot(broadcast_vector<T>(r[2]), v)};
}

template <class T>
VL_FN Vec3<T> rotate_vector_inverse(const float (&r)[3][3], const Vec3<T>& v) {
  return broadcast_vector<T>(r[0]) * v.x + broadcast_vector<T>(r[1]) * v.y +
         broadcast_vector<T>(r[2]) * v.z;
}

// Computes the columns of the rotation matrix of the unit quaternion (w, v).
template <class T>
VL_FN void compute_rotation_columns(T w, const Vec3<T>& v, Vec3<T> (&columns)[3]) {
  const T x = v.x + v.x, y = v.y + v.y, z = v.z + v.z;
  columns[0] = {1.f - y * v.y - z * v.z, x * v.y + z * w, x * v.z - y * w};
  columns[1] = {x * v.y - z * w, 1.f - x * v.x - z * v.z, y * v.z + x * w};
  columns[2] = {x * v.z + y * w, y * v.z - x * w, 1.f - x * v.x - y * v.y};
}

template <class T>
VL_FN T clamp(T value, T min_value, T max_value) {
  return min(max(value, min_value), max_value);
}

}  // namespace vl
