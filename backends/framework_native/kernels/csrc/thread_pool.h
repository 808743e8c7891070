// Threads that share out independent items of work.
#pragma once

#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "isa.h"

namespace infer {

template <bool ForWriting = false>
void prefetch(const void* start, Index bytes) {
  for (Index at = 0; at < bytes; at += kLineWords * sizeof(float)) {
    __builtin_prefetch(static_cast<const char*>(start) + at, ForWriting, ForWriting ? 3 : 2);
    asm volatile("");  // GCC drops a function that only prefetches
  }
}

struct Region {
  const char* start = nullptr;
  Index bytes = 0;
};

// The caller works too, and waits only for threads that took an item. A thread that the system has set aside for
// another process therefore delays nobody, unless it was caught in the middle of an item.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(shares.size()); }

  // Calls work(item, thread) once for each item below `count`. `work` must not throw.
  template <class Work>
  void for_each(Index count, const Work& work) {
    run(count, &work, [](const void* erased, Index item, int thread) { (*(const Work*)erased)(item, thread); });
  }

  // What a later round's items will read, in their order. From the next round on, a thread with nothing to do fetches
  // the start of its share, so that memory is kept busy between rounds.
  void expect(Region region) { expected = region; }

 private:
  using Call = void (*)(const void* work, Index item, int thread);

  // Each thread starts on its own run of neighbouring items, so that it reads memory in order.
  struct alignas(128) Share {
    std::atomic<Index> next{0};
    Index end = 0;
  };

  // How far a thread has fetched its share of a region.
  struct Fetcher {
    Region region, left;

    void aim(Region whole, int thread, int threads);
    void fetch_or_pause();
  };

  // A forked child has none of the threads, and would crash or hang in destroying these.
  struct Workers {
    std::vector<std::thread> threads;
    std::mutex mutex;
    std::condition_variable wake;
    const pid_t process = getpid();
  };

  template <class Ready>
  static bool spin(Fetcher& fetcher, Ready ready);
  void run(Index count, const void* work, Call call);
  void drain(int thread);
  void serve(int thread);
  void await_round(uint64_t finished_round, Fetcher& fetcher);
  void stop();

  std::vector<Share> shares;
  std::unique_ptr<Workers> workers = std::make_unique<Workers>();
  const void* work = nullptr;
  Call call = nullptr;
  Region announced;                             // `expected`, as of this round
  alignas(128) std::atomic<uint64_t> round{0};  // odd while items may be taken
  alignas(128) std::atomic<int> working{0};
  alignas(128) std::atomic<int> sleeping{0};
  std::atomic<bool> stopping{false};
  alignas(128) Region expected;
  Fetcher own_fetcher;
};

}  // namespace infer
