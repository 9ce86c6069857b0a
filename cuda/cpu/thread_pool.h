// A pool that distributes indexed tasks. A step has five short stages, so idle workers spin
// briefly.
#pragma once
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "simd.h"

namespace vl {

class ThreadPool {
 public:
  explicit ThreadPool(int thread_count) {
    for (int worker = 1; worker < thread_count; ++worker)
      workers.emplace_back([=] { run_worker_loop(worker); });
  }

  ~ThreadPool() {
    update_and_notify([&] { is_stopping = true; });
    for (std::thread& worker : workers) worker.join();
  }

  int get_thread_count() const { return workers.size() + 1; }

  // Calls `callback(index, worker)` for each index below `new_task_count`. The caller is worker 0.
  void run_parallel(int new_task_count, std::function<void(int, int)> callback) {
    task = std::move(callback), task_count = new_task_count, has_failed = false,
    unfinished_count = new_task_count;
    update_and_notify([&] { unclaimed_count = new_task_count; });
    run_tasks(0);
    while (unfinished_count > 0) std::this_thread::yield();
    if (has_failed) throw std::bad_alloc();
  }

 private:
  template <class Update>
  void update_and_notify(Update update_state) {
    {
      std::lock_guard<std::mutex> lock(mutex);
      update_state();
    }
    wake_condition.notify_all();
  }

  void run_tasks(int worker) {
    [[maybe_unused]] FlushDenormals denormal_guard;
    for (int remaining_count = unclaimed_count; remaining_count > 0;) {
      if (!unclaimed_count.compare_exchange_weak(remaining_count, remaining_count - 1)) continue;
      try {
        task(task_count - remaining_count, worker);
      } catch (const std::bad_alloc&) {
        has_failed = true;
      }
      --unfinished_count;
      remaining_count = unclaimed_count;
    }
  }

  void run_worker_loop(int worker) {
    const auto should_wake = [&] { return unclaimed_count > 0 || is_stopping; };
    while (!is_stopping) {
      run_tasks(worker);
      const auto spin_deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(500);
      while (!should_wake() && std::chrono::steady_clock::now() < spin_deadline)
        std::this_thread::yield();
      if (should_wake()) continue;
      std::unique_lock<std::mutex> lock(mutex);
      wake_condition.wait(lock, should_wake);
    }
  }

  std::function<void(int, int)> task;
  int task_count = 0;
  std::atomic<int> unclaimed_count{0}, unfinished_count{0};
  std::atomic<bool> is_stopping{false}, has_failed{false};
  std::mutex mutex;
  std::condition_variable wake_condition;
  std::vector<std::thread> workers;
};

}  // namespace vl
