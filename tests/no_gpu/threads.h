// What a kernel and the code that launches it share.
#pragma once

struct Index {
  unsigned x, y, z;
};

extern "C" {
extern Index threadIdx, blockIdx, blockDim, gridDim;
/// Barriers, among the threads that have not yet returned.
void wait_for_block();
void wait_for_warp();
}

constexpr unsigned warpSize = 32;
constexpr unsigned kMostThreads = 1024;

using Kernel = void (*)(void** parameters);

void run_grid(Kernel kernel, void** parameters, Index grid, Index block);
