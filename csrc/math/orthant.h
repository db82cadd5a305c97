// P(every margin F_y - F_k > 0) for F ~ N(M, Q), by Genz's sequential conditioning (GHK).
//
// `Margins` prepares one example, in float64: the margins tightest first, and their covariance's
// Cholesky factor L. `walk` takes lattice points through the margins, and returns the log of each
// point's weight; the probability is the mean weight. The backward functions differentiate that
// estimate exactly.
#pragma once

#include "math/philox.h"

namespace wg {

// Where entry (i, k), k <= i, of a lower triangle is stored.
WG_INLINE constexpr Index lower(Index i, Index k) { return i * (i + 1) / 2 + k; }

// The caller owns the arrays: `count` = classes - 1 entries each, lower(count, 0) in `factor`.
struct Margins {
  Index count;
  Index* rival;  // the class k of each margin
  double* mean;
  double* factor;  // a zero on the diagonal marks a margin that the earlier ones determine

  // False if the label is out of range, an entry is not finite, or a variance is negative.
  template <class T>
  WG_INLINE bool prepare(const T* M, const T* Q, Index y) {
    const Index q = count + 1;
    if (y < 0 || y >= q) return false;
    const auto entry = [&](Index i, Index k) {
      return 0.5 * (double(Q[i * q + k]) + double(Q[k * q + i]));
    };
    const auto covariance = [&](Index i, Index k) {
      return (entry(y, y) - entry(y, k)) + (entry(i, k) - entry(i, y));
    };
    bool valid = entry(y, y) >= 0;
    for (Index i = 0; i < count; ++i) {  // an insertion sort, with its keys in `mean`
      const Index k = i + (i >= y);
      const double gap = double(M[y]) - double(M[k]), variance = covariance(k, k);
      const double rounding = (is_single<T> ? 1e-5 : 1e-13) * (entry(y, y) + entry(k, k));
      valid = valid && abs(gap) < INFINITY && entry(k, k) >= 0 && variance >= -rounding;
      const double key = variance > 0 ? gap / sqrt(variance) : gap > 0 ? INFINITY : -INFINITY;
      Index slot = i;
      for (; slot > 0 && mean[slot - 1] > key; --slot) {
        mean[slot] = mean[slot - 1], rival[slot] = rival[slot - 1];
      }
      mean[slot] = key, rival[slot] = k;
    }
    if (!valid) return false;
    for (Index k = 0; k < count; ++k) {  // by columns, whose entries do not wait for each other
      mean[k] = double(M[y]) - double(M[rival[k]]);
      const double variance = covariance(rival[k], rival[k]);
      valid = valid && variance < INFINITY;
      double rest = variance;
      for (Index j = 0; j < k; ++j) rest -= square(factor[lower(k, j)]);
      const double negligible = (is_single<T> ? 1e-7 : 1e-14) * abs(variance);
      const double pivot = rest > negligible ? sqrt(rest) : 0.0;
      const double inverse = pivot > 0 ? 1 / pivot : 0.0;
      factor[lower(k, k)] = pivot;
      for (Index i = k + 1; i < count; ++i) {
        double sum = covariance(rival[i], rival[k]);
        valid = valid && abs(sum) < INFINITY;
        for (Index j = 0; j < k; ++j) sum -= factor[lower(i, j)] * factor[lower(k, j)];
        factor[lower(i, k)] = sum * inverse;
      }
    }
    return valid;
  }

  // In place of `prepare`, takes margins that a library has ordered and factorised. Each of
  // `lanes` callers copies its own columns.
  template <class T>
  WG_INLINE void adopt(const T* means, const T* L, int lane = 0, int lanes = 1) {
    for (Index i = lane; i < count; i += lanes) mean[i] = means[i];
    for (Index i = 0; i < count; ++i) {
      for (Index k = lane; k <= i; k += lanes) factor[lower(i, k)] = L[i * count + k];
    }
  }

  // In place of `pull_back`, leaves the rest of the chain rule to that library.
  template <class T>
  WG_INLINE void hand_back(const double* by_mean, const double* by_factor, double scale,
                           T* by_means, T* by_L, int lane = 0, int lanes = 1) const {
    for (Index i = lane; i < count; i += lanes) by_means[i] = T(scale * by_mean[i]);
    for (Index i = 0; i < count; ++i) {
      for (Index k = lane; k < count; k += lanes)
        by_L[i * count + k] = k <= i ? T(scale * by_factor[lower(i, k)]) : T(0);
    }
  }

  // From the gradients of `mean` and `factor` (which it overwrites) to those of M and Q.
  template <class T>
  WG_INLINE void pull_back(const double* by_mean, double* by_factor, Index y, T* by_M,
                           T* by_Q) const {
    const Index q = count + 1;
    for (Index k = count - 1; k >= 0; --k) {  // the factorisation, in reverse
      const double pivot = factor[lower(k, k)], inverse = pivot > 0 ? 1 / pivot : 0.0;
      for (Index i = count - 1; i >= k; --i) {
        const double by_sum = by_factor[lower(i, k)] * (k == i ? 0.5 * inverse : inverse);
        by_factor[lower(i, k)] = by_sum;
        if (k < i) by_factor[lower(k, k)] -= by_sum * factor[lower(i, k)];
        for (Index j = 0; j < k; ++j) {
          by_factor[lower(i, j)] -= by_sum * factor[lower(k, j)];
          by_factor[lower(k, j)] -= by_sum * factor[lower(i, j)];
        }
      }
    }
    double mean_total = 0, total = 0;
    for (Index i = 0; i < count; ++i) {
      double row = 0;
      for (Index k = 0; k < count; ++k) {
        const double share = (i == k ? 1.0 : 0.5) * by_factor[k < i ? lower(i, k) : lower(k, i)];
        by_Q[rival[i] * q + rival[k]] = T(share);
        row += share;
      }
      by_Q[rival[i] * q + y] = by_Q[y * q + rival[i]] = T(-row);
      by_M[rival[i]] = T(-by_mean[i]);
      total += row, mean_total += by_mean[i];
    }
    by_Q[y * q + y] = T(total);
    by_M[y] = T(mean_total);
  }
};

// A lattice coordinate is a 32-bit word: point * step + shift, wrapping round, where `step` is
// 2^32 times the generator's entry over the number of points.
// This writes the shifts of the four margins from `first`, a multiple of 4, that lie below `count`.
WG_INLINE void lattice_shifts(std::uint64_t seed, Index example, Index first, Index count,
                              std::uint32_t* shift) {
  const auto words = philox<std::uint32_t>(seed, std::uint32_t(first / 4), std::uint32_t(example),
                                           std::uint32_t(example >> 32), kLatticeStream);
  WG_UNROLL
  for (int i = 0; i < 4; ++i) {
    if (first + i < count) shift[first + i] = words.at[i];
  }
}

// The tent map, which makes the integrand periodic. The result is inside (0, 1) in float32 too.
template <class V, class U>
WG_INLINE V lattice_coordinate(U word) {
  const U folded = (word ^ (U(0u) - (word >> 31))) >> 8;
  return from_word(folded, V(0)) * V(0x1p-23) + V(0x1p-24);
}

// What `walk` leaves for `walk_back` at one margin.
template <class V>
struct Step {
  V score;     // the margin's mean over its deviation, given the earlier noise
  V hazard;    // d log N(score) / d score
  V noise;     // a standard normal, conditioned on lying above -score
  V response;  // d noise / d log N(score); walk_back puts the margin's gradient here
};

// word(i) is the point's lattice coordinate for margin i. The last margin needs none.
template <class V, class Word>
WG_INLINE V walk(const Margins& margins, Step<V>* steps, Word word) {
  V log_weight = V(0);
  for (Index i = 0; i < margins.count; ++i) {
    const double* row = margins.factor + lower(i, 0);
    V centre = V(margins.mean[i]);
    for (Index k = 0; k < i; ++k) centre = centre + V(row[k]) * steps[k].noise;
    Step<V> step{V(0), V(0), V(0), V(0)};
    if (row[i] > 0) {
      const V limit = V(is_single<V> ? 1e15 : 1e100);
      step.score = at_least(at_most(centre * V(1 / row[i]), limit), -limit);
      const LogCdf<V> mass = normal_log_cdf(step.score);
      step.hazard = mass.slope;
      log_weight = log_weight + mass.value;
      if (i + 1 < margins.count) {
        const Quantile<V> draw = normal_quantile(log(lattice_coordinate<V>(word(i))) + mass.value);
        step.noise = -draw.value, step.response = -draw.slope;
      }
    } else {
      log_weight = select(centre > V(0), log_weight, V(-INFINITY));  // a tie is an error
    }
    steps[i] = step;
  }
  return log_weight;
}

// Calls add_mean(i, g) and add_factor(lower(i, k), g) with this point's share of each gradient.
template <class V, class AddMean, class AddFactor>
WG_INLINE void walk_back(const Margins& margins, Step<V>* steps, V by_log_weight, AddMean add_mean,
                         AddFactor add_factor) {
  for (Index i = margins.count - 1; i >= 0; --i) {
    V by_noise = V(0);
    for (Index k = i + 1; k < margins.count; ++k) {
      by_noise = by_noise + V(margins.factor[lower(k, i)]) * steps[k].response;
    }
    const double pivot = margins.factor[lower(i, i)];
    const V by_centre = (by_log_weight + by_noise * steps[i].response) * steps[i].hazard *
                        V(pivot > 0 ? 1 / pivot : 0.0);
    steps[i].response = by_centre;
    add_mean(i, by_centre);
    for (Index k = 0; k < i; ++k) add_factor(lower(i, k), by_centre * steps[k].noise);
    add_factor(lower(i, i), -by_centre * steps[i].score);
  }
}

// Running sums over the points. `misses` sums 1 - weight, which keeps a tiny error probability
// exact; `scaled` sums weight / e^peak, which keeps a tiny probability of being correct.
struct Tally {
  double misses = 0, scaled = 0, peak = -INFINITY;

  WG_INLINE double result(Index points, bool log_correct) const {
    const double n = double(points);
    if (!log_correct) return misses / n;
    return misses < 0.5 * n ? log_one_plus(-misses / n) : peak + log(scaled / n);
  }
  // The result's gradient is this times the sum of (weight / e^peak) times log weight's gradient.
  WG_INLINE double gradient_scale(Index points, bool log_correct) const {
    if (!(scaled > 0)) return 0;
    return log_correct ? 1 / scaled : -exp(peak) / double(points);
  }
};

}  // namespace wg
