#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

namespace {
float scalar(void* pointer) { return *static_cast<float*>(pointer); }
}  // namespace

extern "C" {

void multiply_add(void* out, void** in) {
  *static_cast<float*>(out) = scalar(in[0]) * scalar(in[1]) + scalar(in[2]);
}

void sum_and_difference(void** out, void** in) {
  *static_cast<float*>(out[0]) = scalar(in[0]) + scalar(in[1]);
  *static_cast<float*>(out[1]) = scalar(in[0]) - scalar(in[1]);
}

void scale(const double* x, const double* factor, double* out, int64_t size) {
  for (int64_t i = 0; i < size; ++i) out[i] = x[i] * (factor ? *factor : 1);
}

int require_positive(const float* x, float* out) {
  *out = *x;
  return *x > 0 ? 0 : -7;
}

void weigh_integers(int a, int8_t b, int64_t c, int d, int e, int f, int g, int h, int* out) {
  *out = a + 2 * b + 3 * static_cast<int>(c >> 40) + 4 * d + 5 * e + 6 * f + 7 * g + 8 * h;
}

void call_predicate(int (*predicate)(), int* out) { *out = predicate(); }

void count_overlaps(void* out, void**) {
  static std::atomic<int> inside;
  ++inside;
  std::this_thread::sleep_for(std::chrono::milliseconds(2));
  *static_cast<float*>(out) = static_cast<float>(inside--);
}

void forget(void*, void**) {}
}
