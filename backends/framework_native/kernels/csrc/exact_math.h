// Functions built from IEEE arithmetic alone. The C library's differ in the last bit from one system to the next.
#pragma once

#include <cmath>

namespace infer {

// For positive, finite x.
inline double exact_log(double x) {
  int exponent;
  double mantissa = std::frexp(x, &exponent);
  if (mantissa < 0.7071067811865476) mantissa *= 2, exponent--;
  const double s = (mantissa - 1) / (mantissa + 1);
  double series = 0;
  for (int n = 21; n > 0; n -= 2) series = series * s * s + 1.0 / n;
  return 2 * s * series + exponent * 0.6931471805599453;
}

struct Rotation {
  double cosine, sine;
};

// Accurate to far below a float's precision, for angles up to 2^27.
inline Rotation exact_rotation(double angle) {
  const double quarters = std::floor(angle * 0.6366197723675814 + 0.5);
  // pi / 2 in two parts; the first is short enough for its product to be exact.
  const double rest = (angle - quarters * 1.5707963109016418) - quarters * 1.5893254773528196e-08;
  double cosine = 1, sine = 1;
#pragma GCC unroll 7
  for (int n = 14; n > 0; n -= 2) {
    cosine = 1 - cosine * rest * rest * (1.0 / (n * (n - 1)));
    sine = 1 - sine * rest * rest * (1.0 / (n * (n + 1)));
  }
  sine *= rest;
  switch (static_cast<long long>(quarters) & 3) {
    case 0:
      return {cosine, sine};
    case 1:
      return {-sine, cosine};
    case 2:
      return {-cosine, -sine};
    default:
      return {sine, -cosine};
  }
}

}  // namespace infer
