// Runs of neighbouring elements, moved by one instruction where their address allows it.
#pragma once

#include <cstring>

#include "cuda/launch.h"

// Repeats a statement with a constant index, which keeps the arrays that it indexes in registers.
#define WG_FOR(i, count) \
  WG_DEVICE_UNROLL       \
  for (int i = 0; i < (count); ++i)

namespace wg::cuda {

template <class T>
inline constexpr int kPack = 16 / sizeof(T);

template <class T, int N = kPack<T>>
struct alignas(N * sizeof(T)) Pack {
  T at[N];
  WG_DEVICE T& operator[](int i) { return at[i]; }
  WG_DEVICE const T& operator[](int i) const { return at[i]; }
};

template <class P>
WG_DEVICE bool aligned_for(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) % sizeof(P) == 0;
}

template <class T>
WG_DEVICE Index offset_of(const View<T>& view, Index row, Index column) {
  return row * view.row_stride + column * view.column_stride;
}

template <int N, class T>
WG_DEVICE bool is_one_load(const View<T>& from, const T* first, int count) {
  return count == N && from.column_stride == 1 && aligned_for<Pack<T, N>>(first);
}

template <int N, class T>
WG_DEVICE Pack<T, N> gather(const View<T>& from, const T* first, int count) {
  Pack<T, N> pack;
  WG_FOR(u, N) pack[u] = u < count ? first[u * from.column_stride] : T(0);
  return pack;
}

// The first `count` elements from (row, column) on, and then zeros.
template <int N, class T>
WG_DEVICE Pack<T, N> load(const View<T>& from, Index row, Index column, int count) {
  const T* first = from.data + offset_of(from, row, column);
  if (is_one_load<N>(from, first, count)) return *reinterpret_cast<const Pack<T, N>*>(first);
  return gather<N>(from, first, count);
}

template <class T, int N>
WG_DEVICE void store(T* first, const Pack<T, N>& pack, int count) {
  if (count == N && aligned_for<Pack<T, N>>(first)) {
    return store_whole(reinterpret_cast<Pack<T, N>*>(first), pack);
  }
  WG_FOR(u, N) {
    if (u < count) first[u] = pack[u];
  }
}

// Adds to a sum that only this thread touches.
template <class T>
WG_DEVICE void add_to(T* sum, Pack<T> value, int count, bool first) {
  const Pack<T> before = load<kPack<T>>(View<T>{sum, 0, 1}, 0, 0, first ? 0 : count);
  WG_FOR(u, kPack<T>) value[u] += before[u];
  store(sum, value, count);
}

// t += some rows of S A, for a symmetric q x q matrix S and one pack of A's columns. Rows past the
// last repeat it.
template <class T, int Rows>
WG_DEVICE void add_symmetric_product(const T* S, Index q, Index first_row, const View<T>& A,
                                     Index column, int count, Pack<T> (&t)[Rows]) {
  const int last = items_before(q, first_row, Rows) - 1;
  const T* entries = S + first_row;
  for (Index k = 0; k < q; ++k, entries += q) {
    const Pack<T> a = load<kPack<T>>(A, k, column, count);
    WG_FOR(i, Rows) {
      const T s = entries[smaller(i, last)];
      WG_FOR(u, kPack<T>) t[i][u] += s * a[u];
    }
  }
}

}  // namespace wg::cuda
