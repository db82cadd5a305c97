// A square root of the logits' covariance, whose first columns move the softmax most.
//
// A shift that all logits share changes no softmax, so they are centred on a mean that favours the
// likely classes. Cholesky's method then takes the classes by their weight times their variance.
#pragma once

#include "math/team.h"

namespace wg {

// Each variance grows by this share, or by its rounding, so that a singular Q has a factor.
inline constexpr double kJitter = 0x1p-11, kLeastPivot = 1e-30;
// A class is masked if it is this far behind, in nats plus deviations of the noisiest class.
inline constexpr double kMaskedNats = 1000, kMaskedDeviations = 40;
inline constexpr Index kPivotsAtOnce = 12, kCholeskyArrays = 4 + kPivotsAtOnce;

template <class T, class Team>
struct CentredCholesky {
  using V = typename Team::V;

  const Team& team;
  Index classes;
  const T *mean, *Q;  // `mean` is padded, and its largest entry is 0
  Block<T> arrays;    // kCholeskyArrays of them
  std::int32_t* order;
  Block<T> columns;  // the result: a row for each column of the factor

  // False if Q is no covariance.
  WG_INLINE bool run() const {
    T *weight = arrays[0], *with_centre = arrays[1], *variance = arrays[2], *place = arrays[3];
    const Block<T> known{arrays[4], arrays.stride};
    const Index q = classes;
    team.each_item(padded_for_lanes(q), [&](Index k) { variance[k] = k < q ? Q[k * (q + 1)] : 0; });
    team.wait();
    V mass = V(0), noise = V(0), widest = V(0), faults = V(0);
    team.each(q, [&](Index k) {
      const V w = exp(V(0.5) * team.load(mean + k)), own = team.load(variance + k);
      team.store(weight + k, w);
      mass = mass + w, noise = noise + w * own, widest = at_least(widest, own);
      faults = select(own >= V(0), faults, V(1));
    });
    const T scale = 1 / team.sum(team.sum_warps(mass));
    const T typical = scale * team.sum(team.sum_warps(noise));
    const T masked =
        -T(kMaskedNats) - T(kMaskedDeviations) * sqrt(team.highest(team.highest_warps(widest)));
    team.wait();
    V shared = V(0);
    team.each(q, [&](Index k) {
      V sum = V(0);
      for (Index i = 0; i < q; ++i) sum = sum + V(weight[i]) * team.read(Q + i * q, k, q, T(0));
      team.store(with_centre + k, V(scale) * sum);
      shared = shared + V(scale * scale) * sum * team.load(weight + k);
      faults = select(abs(sum) < V(INFINITY), faults, V(1));
    });
    const T centre = team.sum(team.sum_warps(shared));
    if (team.sum(team.sum_warps(faults)) > 0) return false;

    team.each(q, [&](Index k) {  // the sort's keys replace the weights
      const V own = team.load(variance + k) - V(2) * team.load(with_centre + k) + V(centre);
      const V key = at_least(team.load(weight + k) * own, V(0));
      team.store(weight + k, select(team.load(mean + k) > V(masked), key, V(-1)));
    });
    team.wait();
    team.each_row(q, [&](Index k) {
      V ahead = V(0);
      for (Index j = 0; j < q; j += Team::kSize) {
        const V key = team.load(weight + j), own(weight[k]);
        const V on_a_tie = select(team.index(j) < V(k), V(1), V(0));
        ahead = ahead + select(key > own, V(1), select(key == own, on_a_tie, V(0)));
      }
      const T rank = team.sum(ahead);
      if (team.is_first_lane())
        order[Index(rank)] = std::int32_t(k), place[k] = weight[k] < 0 ? -1 : rank;
    });
    team.wait();

    const T rounding = 2 * kEpsilon<T> * T(q + 4);
    for (Index first = 0; first < q; first += kPivotsAtOnce) {
      const Index count = q - first < kPivotsAtOnce ? q - first : kPivotsAtOnce;
      team.each_item(first, [&](Index i) {
        for (Index r = 0; r < count; ++r) known[r][i] = columns[i][order[first + r]];
      });
      team.wait();
      team.multiply({known.data, known.stride, 1}, count, first, columns, padded_for_lanes(q),
                    {columns[first], columns.stride});
      team.wait();
      for (Index j = first; j < first + count; ++j) {
        const Index p = order[j];
        const T own = variance[p] - 2 * with_centre[p] + centre;
        T rest =
            own + at_least(T(kJitter) * own, rounding * (variance[p] + typical)) - columns[j][p];
        for (Index i = first; i < j; ++i) rest -= square(columns[i][p]);
        rest = place[p] < 0 ? 1 : rest + T(kLeastPivot);
        if (!(rest > 0)) return false;
        const T pivot = sqrt(rest);
        team.wait();
        team.each(q, [&](Index k) {
          V sum = team.read(Q + p * q, k, q, T(0)) - team.load(with_centre + k) +
                  V(centre - with_centre[p]) - team.load(columns[j] + k);
          for (Index i = first; i < j; ++i)
            sum = sum - V(columns[i][p]) * team.load(columns[i] + k);
          const V at = team.read(place, k, q, T(-1));
          team.store(columns[j] + k,
                     select(at > V(j), sum * V(1 / pivot), select(at == V(j), V(pivot), V(0))));
        });
        team.wait();
      }
    }
    return true;
  }
};

}  // namespace wg
