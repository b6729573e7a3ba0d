// FFTW behind the interface that FFT libraries tend to have: a handle, an optional buffer to
// multiply by, and a status.
#include <fftw3.h>

#include <algorithm>
#include <complex>

using Complex = std::complex<float>;

struct App {
  int size;
  fftwf_plan in_place;
};

extern "C" {

App* make_app(int size) {
  fftwf_complex* buffer = fftwf_alloc_complex(size);
  fftwf_plan plan =
      fftwf_plan_dft_1d(size, buffer, buffer, FFTW_FORWARD, FFTW_ESTIMATE | FFTW_UNALIGNED);
  fftwf_free(buffer);
  return new App{size, plan};
}

int fft(App* app, void* in, void* out, void* kernel) {
  if (!app) return 4;
  auto* result = static_cast<Complex*>(out);
  if (in != out) std::copy_n(static_cast<Complex*>(in), app->size, result);
  auto* data = static_cast<fftwf_complex*>(out);
  fftwf_execute_dft(app->in_place, data, data);
  for (int i = 0; kernel && i < app->size; ++i) result[i] *= static_cast<Complex*>(kernel)[i];
  return 0;
}
}
