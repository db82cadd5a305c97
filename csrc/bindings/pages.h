// A large fresh output costs a page fault every 4 KiB, which can take longer than computing it.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace wg::bindings {

// For host memory that is about to be written in full: asks for 2 MiB pages, as NumPy does, and
// has torch's threads map them now. Threads that first met in a page would each clear a copy of it.
// This is only advice, so a refusal is harmless.
inline void prepare_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  static constexpr std::uintptr_t kHuge = 2 << 20;
  if (bytes < 2 * kHuge) return;
  const std::uintptr_t at = reinterpret_cast<std::uintptr_t>(data), page = sysconf(_SC_PAGESIZE);
  struct Span {
    std::uintptr_t begin, end;
    void advise(int advice) const { madvise(reinterpret_cast<void*>(begin), end - begin, advice); }
  } whole{(at + page - 1) / page * page, (at + bytes) / page * page};
  whole.advise(MADV_HUGEPAGE);
#ifdef MADV_POPULATE_WRITE
  const auto map = [](std::int64_t first, std::int64_t last, void* context) {
    const Span& all = *static_cast<Span*>(context);
    Span{std::max<std::uintptr_t>(all.begin, first * kHuge),
         std::min<std::uintptr_t>(all.end, last * kHuge)}
        .advise(MADV_POPULATE_WRITE);
  };
  torch_parallel_for(whole.begin / kHuge, (whole.end + kHuge - 1) / kHuge, 1, map, &whole);
#endif
#endif
}

}  // namespace wg::bindings
