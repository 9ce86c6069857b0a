// A block merge-sorts one tile's keys: in shared memory, and in global memory beyond a chunk.
// Keys are distinct, so the result does not depend on the order in which the pairs were scattered.
#pragma once
#include "job.h"

namespace vl {

// Odd, so that neighbouring threads' keys lie in different banks.
constexpr int kKeysPerThread = 7, kChunkSize = kBlockSize * kKeysPerThread;
constexpr Key kSentinelKey = ~0ull;

struct ThreadKeys {
  Key keys[kKeysPerThread];

  VL_FN void load_sorted(const Key* source, int key_count, int first_key) {
    VL_UNROLL for (int i = 0; i < kKeysPerThread; ++i) {
      keys[i] = first_key + i < key_count ? source[first_key + i] : kSentinelKey;
    }
    VL_UNROLL for (int round = 0; round < kKeysPerThread; ++round) {
      VL_UNROLL for (int i = round % 2; i + 1 < kKeysPerThread; i += 2) {
        const Key a = keys[i], b = keys[i + 1];
        keys[i] = a < b ? a : b, keys[i + 1] = a < b ? b : a;
      }
    }
  }

  // Loads the keys from index `first_key` on of the sequence in which each two sorted runs of
  // `source` are merged.
  VL_FN void load_merged(const Key* source, int key_count, int first_key, int run_length) {
    const int begin = first_key - first_key % (2 * run_length);
    const int middle = min(begin + run_length, key_count),
              end = min(middle + run_length, key_count);
    // Binary search of the merge path: earlier indices consume the runs up to a and diagonal - a.
    const int diagonal = first_key + middle;
    int a = max(begin, diagonal - end);
    for (int limit = min(first_key, middle); a < limit;) {
      const int probe = a + (limit - a) / 2;
      if (source[probe] < source[diagonal - probe - 1]) {
        a = probe + 1;
      } else {
        limit = probe;
      }
    }
    int b = diagonal - a;
    Key key_a = a < middle ? source[a] : kSentinelKey, key_b = b < end ? source[b] : kSentinelKey;
    VL_UNROLL for (int i = 0; i < kKeysPerThread; ++i) {
      const bool from_a = key_a < key_b;
      keys[i] = from_a ? key_a : key_b;
      a += from_a, b += !from_a;
      const int next_index = from_a ? a : b;
      const Key next_key = next_index < (from_a ? middle : end) ? source[next_index] : kSentinelKey;
      key_a = from_a ? next_key : key_a, key_b = from_a ? key_b : next_key;
    }
  }

  VL_FN void store_keys(Key* destination, int key_count, int first_key) const {
    VL_UNROLL for (int i = 0; i < kKeysPerThread; ++i) {
      if (first_key + i < key_count) destination[first_key + i] = keys[i];
    }
  }
};

VL_FN void sort_chunk(const Key* source, Key* destination, int key_count) {
  __shared__ Key keys[kChunkSize];
  const int first_key = threadIdx.x * kKeysPerThread;
  ThreadKeys thread_keys;
  if (first_key < key_count)
    thread_keys.load_sorted(source, key_count, first_key),
        thread_keys.store_keys(keys, key_count, first_key);
  __syncthreads();
  for (int run_length = kKeysPerThread; run_length < key_count; run_length *= 2) {
    if (first_key < key_count) thread_keys.load_merged(keys, key_count, first_key, run_length);
    __syncthreads();
    if (first_key < key_count) thread_keys.store_keys(keys, key_count, first_key);
    __syncthreads();
  }
  for (int i = threadIdx.x; i < key_count; i += kBlockSize) destination[i] = keys[i];
  __syncthreads();
}

// Sorts each tile's range of `job.keys`, with one block per tile.
VL_FN void sort_pairs(const Job& job) {
  if (!job.has_capacity()) return;
  const Range range = job.ranges[blockIdx.x];
  Key* const keys = job.keys + range.begin;
  Key* const scratch = (Key*)job.cells + range.begin;  // the cells are no longer needed

  // Each global-memory merge swaps buffers, and the last must end in `keys`.
  bool is_in_scratch = false;
  for (int run_length = kChunkSize; run_length < range.count; run_length *= 2)
    is_in_scratch = !is_in_scratch;
  for (int first_key = 0; first_key < range.count; first_key += kChunkSize) {
    sort_chunk(keys + first_key, (is_in_scratch ? scratch : keys) + first_key,
               min(kChunkSize, range.count - first_key));
  }
  for (int run_length = kChunkSize; run_length < range.count;
       run_length *= 2, is_in_scratch = !is_in_scratch) {
    for (int first_key = threadIdx.x * kKeysPerThread; first_key < range.count;
         first_key += kChunkSize) {
      ThreadKeys thread_keys;
      thread_keys.load_merged(is_in_scratch ? scratch : keys, range.count, first_key, run_length);
      thread_keys.store_keys(is_in_scratch ? keys : scratch, range.count, first_key);
    }
    __syncthreads();
  }
}

}  // namespace vl
