#include "thread_pool.h"

#include <algorithm>
#include <chrono>

#include "cpu.h"

namespace infer {
namespace {

// Long enough to stay awake through the Python between two steps.
constexpr auto kSpinTime = std::chrono::microseconds(1000);
constexpr int kSpinsBeforeYield = 512;
// Well within a core's second-level cache, in steps short enough not to delay the next round.
constexpr Index kMostFetched = 256 << 10, kFetchStep = 1024;

}  // namespace

void ThreadPool::Fetcher::aim(Region whole, int thread, int threads) {
  if (whole.start == region.start) return;
  region = whole;
  left = {whole.start + whole.bytes * thread / threads, std::min(whole.bytes / threads, kMostFetched)};
}

void ThreadPool::Fetcher::fetch_or_pause() {
  if (left.bytes > 0) {
    prefetch(left.start, kFetchStep);
    left.start += kFetchStep, left.bytes -= kFetchStep;
    return;
  }
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

// Spins briefly, then offers the core to any other thread that wants it.
template <class Ready>
bool ThreadPool::spin(Fetcher& fetcher, Ready ready) {
  for (int spins = 0; spins < kSpinsBeforeYield; spins++) {
    if (ready()) return true;
    fetcher.fetch_or_pause();
  }
  std::this_thread::yield();
  return false;
}

ThreadPool::ThreadPool(int threads) : shares(threads) {
  try {
    for (int thread = 1; thread < threads; thread++) workers->threads.emplace_back([this, thread] { serve(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { workers->process == getpid() ? stop() : void(workers.release()); }

void ThreadPool::stop() {
  {
    std::lock_guard lock(workers->mutex);
    stopping = true;
  }
  workers->wake.notify_all();
  for (std::thread& worker : workers->threads) worker.join();
}

void ThreadPool::run(Index count, const void* new_work, Call new_call) {
  if (count <= 1 || size() == 1) {
    for (Index item = 0; item < count; item++) new_call(new_work, item, 0);
    return;
  }
  work = new_work, call = new_call, announced = expected;
  for (int thread = 0; thread < size(); thread++) {
    shares[thread].next.store(count * thread / size(), std::memory_order_relaxed);
    shares[thread].end = count * (thread + 1) / size();
  }
  round++;
  if (sleeping > 0) {
    std::lock_guard lock(workers->mutex);
    workers->wake.notify_all();
  }
  drain(0);
  round++;
  own_fetcher.aim(expected, 0, size());
  while (!spin(own_fetcher, [&] { return working == 0; })) {
  }
}

void ThreadPool::drain(int thread) {
  for (int offset = 0; offset < size(); offset++) {
    Share& share = shares[(thread + offset) % size()];
    while (share.next.load(std::memory_order_relaxed) < share.end) {
      const Index item = share.next.fetch_add(1, std::memory_order_relaxed);
      if (item < share.end) call(work, item, thread);
    }
  }
}

void ThreadPool::serve(int thread) {
  const StandardFloats floats;
  Fetcher fetcher;
  for (uint64_t finished_round = 0; await_round(finished_round, fetcher), !stopping;) {
    // Announced before the round is read: either the caller waits for this thread, or this thread sees it closed.
    working++;
    finished_round = round;
    if (finished_round % 2) drain(thread), fetcher.aim(announced, thread, size());
    working--;
  }
}

void ThreadPool::await_round(uint64_t finished_round, Fetcher& fetcher) {
  const auto ready = [&] {
    const uint64_t now = round;
    return (now % 2 && now != finished_round) || stopping;
  };
  for (const auto start = std::chrono::steady_clock::now(); std::chrono::steady_clock::now() - start < kSpinTime;) {
    if (spin(fetcher, ready)) return;
  }
  std::unique_lock lock(workers->mutex);
  sleeping++;
  workers->wake.wait(lock, ready);
  sleeping--;
}

}  // namespace infer
