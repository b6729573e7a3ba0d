// The part of CUDA C++ that CuPy's kernels use, for a host compiler. Any other part is an error.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include <type_traits>
#include <utility>

#include "threads.h"

// NVIDIA's headers have given the other keywords a meaning for the host. Blocks run one by one.
#undef __shared__
#define __shared__ static
#undef __launch_bounds__
#define __launch_bounds__(...)
#define __noinline__
#define __CUDACC_VER_MAJOR__ 13

#define __syncthreads wait_for_block
inline void __syncwarp(unsigned = -1) { wait_for_warp(); }

template <class T, class Lane>
T value_of_lane(T value, Lane choose) {
  static T values[kMostThreads];
  unsigned thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  values[thread] = value;
  wait_for_warp();
  value = values[thread / warpSize * warpSize + choose(int(thread % warpSize))];
  wait_for_warp();
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int bits, int = warpSize) {
  return value_of_lane(value, [=](int lane) { return lane ^ bits; });
}

template <class T>
T __shfl_up_sync(unsigned, T value, int by, int width = warpSize) {
  return value_of_lane(value, [=](int lane) { return lane % width < by ? lane : lane - by; });
}

inline long long clock64() {
  static long long cycles;
  return cycles += 1 << 30;
}

// Fibers are never interrupted.
#define ATOMICS(T)                                                               \
  inline T atomicAdd(T* at, T value) { return std::exchange(*at, *at + value); } \
  inline T atomicCAS(T* at, T old, T value) { return std::exchange(*at, *at == old ? value : *at); }
ATOMICS(int)
ATOMICS(unsigned)
ATOMICS(unsigned long long)
ATOMICS(float)
ATOMICS(double)

template <class A, class B>
using CommonNumber = std::enable_if_t<std::is_arithmetic_v<A> && std::is_arithmetic_v<B>,
                                      decltype(std::declval<A>() + std::declval<B>())>;

// As fmin and fmax do, these ignore a NaN.
template <class A, class B, class T = CommonNumber<A, B>>
T min(A a, B b) {
  return T(a) < T(b) || b != b ? T(a) : T(b);
}

template <class A, class B, class T = CommonNumber<A, B>>
T max(A a, B b) {
  return T(a) > T(b) || b != b ? T(a) : T(b);
}

inline double sinpi(double x) { return sin(M_PI * remainder(x, 2)); }
inline double cospi(double x) { return cos(M_PI * remainder(x, 2)); }

template <class To, class From>
To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#define __float_as_int same_bits<int, float>
#define __int_as_float same_bits<float, int>
#define __double_as_longlong same_bits<long long, double>
#define __longlong_as_double same_bits<double, long long>

template <class... Parameters, size_t... kIndices>
void call_with(void (*kernel)(Parameters...), void** values, std::index_sequence<kIndices...>) {
  kernel(*static_cast<Parameters*>(values[kIndices])...);
}

template <class... Parameters>
void call_with(void (*kernel)(Parameters...), void** values) {
  call_with(kernel, values, std::index_sequence_for<Parameters...>());
}

// Every kernel of CuPy's starts with these, and they are what is worth precompiling.
#include <cupy/complex.cuh>
// clang-format off: the next one needs this.
#include <cupy/carray.cuh>
#include <cupy/atomics.cuh>
// clang-format on
