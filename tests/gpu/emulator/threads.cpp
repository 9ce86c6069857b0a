// Runs a grid, one block at a time, with a fibre for each thread.
//
// The schedule is as adversarial as CUDA allows, so that a missing barrier gives a wrong result:
// blocks, warps and lanes run in shuffled order, each up to its next barrier, and shared memory
// starts as NaN.
#include <link.h>
#include <ucontext.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "device.h"

Dim1 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr unsigned kWarpSize = 32, kMaxThreads = 1024, kStackBytes = (64 << 10) + 64;
enum class State { kReady, kAtWarp, kAtBlock, kDone };

struct Fibre {
  void* jump_buffer[5];
  State state;
  int line;
  uint64_t value;
};

Fibre fibres[kMaxThreads];
alignas(64) char stacks[kMaxThreads][kStackBytes];
unsigned started_count;
void* scheduler[5];
Kernel kernel;
const void* argument;
uint64_t warp_values[kWarpSize];
bool block_value;
const char* fault_message;
std::minstd_rand random_engine;

// The builtin jumps save no signal mask, which makes them far faster than swapcontext.
// The compiler must assume that these change any register and any memory.
[[gnu::noinline, gnu::noipa]] void jump_to_context(void** target_context) {
  __builtin_longjmp(target_context, 1);
}

[[gnu::noinline, gnu::noipa]] void switch_fibre(void** source_context, void** target_context) {
  if (!__builtin_setjmp(source_context)) jump_to_context(target_context);
}

void suspend_fibre(State state, uint64_t value, int line) {
  Fibre& self = fibres[threadIdx.x];
  self.state = state, self.value = value, self.line = line;
  switch_fibre(self.jump_buffer, scheduler);
}

void run_fibre_loop() {
  for (;;) {
    suspend_fibre(State::kDone, 0, 0);
    kernel(argument);
  }
}

[[gnu::noinline, gnu::noipa]] void start_fibre() {
  threadIdx.x = started_count++;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[threadIdx.x], 0, kStackBytes};
  makecontext(&context, run_fibre_loop, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

std::vector<unsigned> get_shuffled_indices(unsigned count) {
  std::vector<unsigned> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  std::shuffle(indices.begin(), indices.end(), random_engine);
  return indices;
}

bool are_converged(const Fibre* begin, unsigned count) {
  return std::all_of(begin, begin + count, [&](const Fibre& fibre) {
    return fibre.state == begin->state && fibre.line == begin->line;
  });
}

void run_warp(unsigned warp) {
  Fibre* const lanes = fibres + warp * kWarpSize;
  do {
    const unsigned lane_permutation = random_engine() % kWarpSize;
    for (unsigned i = 0; i < kWarpSize; ++i) {
      threadIdx.x = warp * kWarpSize + (i ^ lane_permutation);
      switch_fibre(scheduler, fibres[threadIdx.x].jump_buffer);
    }
    if (!are_converged(lanes, kWarpSize))
      fault_message = "the lanes of a warp wait at different barriers";
    for (unsigned lane = 0; lane < kWarpSize; ++lane) warp_values[lane] = lanes[lane].value;
  } while (!fault_message && lanes->state == State::kAtWarp);
}

void run_block() {
  do {
    for (const unsigned warp : get_shuffled_indices(blockDim.x / kWarpSize)) run_warp(warp);
    if (!fault_message && !are_converged(fibres, blockDim.x))
      fault_message = "the warps of a block wait at different barriers";
    block_value = std::any_of(fibres, fibres + blockDim.x, [](const Fibre& f) { return f.value; });
  } while (!fault_message && fibres->state == State::kAtBlock);
}

struct ByteRange {
  char* begin;
  size_t count;
};

ByteRange find_shared_memory() {
  __shared__ char probe;
  ByteRange region = {&probe, 0};
  const auto match_tls_segment = [](dl_phdr_info* library, size_t, void* result) -> int {
    ByteRange& bytes = *(ByteRange*)result;
    char* const begin = (char*)library->dlpi_tls_data;
    for (const auto* segment = library->dlpi_phdr;
         segment < library->dlpi_phdr + library->dlpi_phnum; ++segment) {
      if (segment->p_type == PT_TLS && begin && size_t(bytes.begin - begin) < segment->p_memsz) {
        bytes = {begin, segment->p_memsz};
      }
    }
    return bytes.count > 0;
  };
  dl_iterate_phdr(match_tls_segment, &region);
  return region;
}

}  // namespace

const uint64_t* sync_warp(unsigned lanes, uint64_t value, int line) {
  if (lanes != ~0u) fault_message = "only whole warps are emulated";
  suspend_fibre(State::kAtWarp, value, line);
  return warp_values;
}

bool sync_block(bool value, int line) {
  suspend_fibre(State::kAtBlock, value, line);
  return block_value;
}

const char* run_grid(Kernel new_kernel, const void* new_argument, unsigned block_count,
                     unsigned thread_count) {
  const ByteRange shared_memory = find_shared_memory();
  if (!shared_memory.count) return "shared memory was not found";
  kernel = new_kernel, argument = new_argument, gridDim.x = block_count, blockDim.x = thread_count;
  // A fault leaves fibres in the middle of a kernel.
  if (fault_message) started_count = 0, fault_message = nullptr;
  while (started_count < thread_count) start_fibre();
  for (const unsigned block : get_shuffled_indices(block_count)) {
    blockIdx.x = block;
    memset(shared_memory.begin, 0xff, shared_memory.count);
    run_block();
    if (fault_message) break;
  }
  return fault_message;
}

}  // namespace emulator
