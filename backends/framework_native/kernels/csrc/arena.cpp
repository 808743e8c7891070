#include "arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>

namespace infer {

constexpr Index kHugePage = Index{2} << 20, kSmallestMapping = Index{128} << 20, kAlignment = 64;

void give_back(char* start, Index count) {
  const Index page = sysconf(_SC_PAGESIZE), address = reinterpret_cast<Index>(start);
  const Index first = round_up(address, page), size = (address + count) / page * page - first;
  if (size <= 0) return;
#ifdef __linux__
  madvise(reinterpret_cast<void*>(first), size, MADV_DONTNEED);
#else  // where that advice is only a hint
  mmap(reinterpret_cast<void*>(first), size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
#endif
}

Arena::~Arena() {
  for (const Mapping& mapping : mappings) munmap(mapping.start, mapping.size);
}

char* Arena::bytes(Index count) {
  count = round_up(count, kAlignment);
  if (count > left) {
    const Index usable = std::max(count, kSmallestMapping), size = usable + kHugePage;
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
    mappings.push_back({start, size});
    next = reinterpret_cast<char*>(round_up(reinterpret_cast<Index>(start), kHugePage));
    left = usable;
#ifdef MADV_HUGEPAGE
    // Whole huge pages only, so that a ragged end does not commit one more.
    madvise(next, usable / kHugePage * kHugePage, use == Use::dense ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
  }
  char* result = next;
  next += count, left -= count;
  return result;
}

}  // namespace infer
