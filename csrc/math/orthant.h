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

// The lanes that share an example. A team of a GPU's threads has the same members.
struct OneLane {
  static constexpr int kLanes = 1, lane = 0;
  static WG_INLINE void wait() {}  // for the others, whose writes can then be read
  static WG_INLINE double sum(double x) { return x; }
};

// Calls f(i, k) for this lane's share of a lower triangle.
template <class Team, class F>
WG_INLINE void each_lower(const Team& team, Index side, F f) {
  for (int i = 0, k = team.lane;; k += Team::kLanes) {
    while (k > i) k -= ++i;
    if (i >= side) return;
    f(i, k);
  }
}

// A gradient's sum times `Tally::gradient_scale`. Where that is 0, the sum may have overflowed.
WG_INLINE double scaled_sum(double sum, double scale) { return scale == 0 ? 0 : sum * scale; }

// Below this variance, an example is walked at a larger scale, where no gradient overflows.
inline constexpr double kTinyVariance = 1e-12;
// A lower mean, such as -inf, counts as this.
inline constexpr double kMaskedMean = -1e100;

// The caller owns the arrays: `count` = classes - 1 entries each, lower(count, 0) in `factor`.
struct Margins {
  Index count;
  Index* rival;  // the class k of each margin
  double* mean;
  double* factor;   // a zero on the diagonal marks a margin that the earlier ones determine
  double gain = 1;  // `mean` and `factor` are those of the outputs times this

  // Brings the least variance up to 1, if it is tiny, but none above 2^100.
  template <class T>
  WG_INLINE void choose_gain(const T* Q) {
    T least = 1, most = 0;
    for (Index k = 0; k <= count; ++k) {
      const T variance = Q[k * (count + 2)];
      least = variance > 0 ? at_most(least, variance) : least, most = at_least(most, variance);
    }
    const double unit = at_least(at_least(double(least), 0x1p-100 * most), 0x1p-1022);
    gain = unit < kTinyVariance ? 1 / sqrt(unit) : 1;
  }

  // Turns the gradient by the scaled covariance into that by Q.
  template <class T, class Team>
  WG_INLINE void undo_gain(T* grad_Q, const Team& team) const {
    const Index size = square(count + 1);
    team.wait();
    T largest = 0;
    for (Index i = 0; i < size; ++i) largest = at_least(largest, abs(grad_Q[i]));
    const double scale = at_most(square(gain), kLargestSlope<T> / largest);
    team.wait();
    for (Index i = team.lane; i < size; i += Team::kLanes) grad_Q[i] = T(scale * grad_Q[i]);
  }

  // False if the label is out of range, a variance is negative, or an entry is not finite. A mean
  // may be -inf.
  template <class T, class Team = OneLane>
  WG_INLINE bool prepare(const T* M, const T* Q, Index y, const Team& team = {}) {
    const Index q = count + 1;
    if (y < 0 || y >= q) return false;
    const auto entry = [&](Index i, Index k) {
      return 0.5 * (double(Q[i * q + k]) + double(Q[k * q + i]));
    };
    const auto covariance = [&](Index i, Index k) {
      return (entry(y, y) - entry(y, k)) + (entry(i, k) - entry(i, y));
    };
    const auto gap_to = [&](Index k) {
      return at_least(double(M[y]), kMaskedMean) - at_least(double(M[k]), kMaskedMean);
    };
    bool valid = entry(y, y) >= 0;
    for (Index i = team.lane; i < count; i += Team::kLanes) {  // the sort's keys, in `mean`
      const Index k = i + (i >= y);
      const double gap = gap_to(k), variance = covariance(k, k);
      const double rounding = (is_single<T> ? 1e-5 : 1e-13) * (entry(y, y) + entry(k, k));
      valid = valid && abs(gap) < INFINITY && entry(k, k) >= 0 && variance >= -rounding;
      mean[i] = variance > 0 ? gap / sqrt(variance) : gap > 0 ? INFINITY : -INFINITY;
    }
    if (team.sum(!valid) > 0) return false;
    team.wait();
    for (Index i = team.lane; i < count; i += Team::kLanes) {
      Index place = 0;
      for (Index j = 0; j < i; ++j) place += mean[j] <= mean[i];
      for (Index j = i + 1; j < count; ++j) place += mean[j] < mean[i];
      rival[place] = i + (i >= y);
    }
    team.wait();
    choose_gain(Q);
    for (Index i = team.lane; i < count; i += Team::kLanes) mean[i] = gain * gap_to(rival[i]);
    each_lower(team, count, [&](Index i, Index k) {
      factor[lower(i, k)] = square(gain) * covariance(rival[i], rival[k]);
      valid = valid && abs(factor[lower(i, k)]) < INFINITY;
    });
    team.wait();
    for (Index k = 0; k < count; ++k) {  // by columns, whose entries do not wait for each other
      double* top = factor + lower(k, 0);
      double rest = top[k];
      for (Index j = 0; j < k; ++j) rest -= square(top[j]);
      const double negligible = (is_single<T> ? 1e-7 : 1e-14) * abs(top[k]);
      const double pivot = rest > negligible ? sqrt(rest) : 0.0;
      const double inverse = pivot > 0 ? 1 / pivot : 0.0;
      for (Index i = k + 1 + team.lane; i < count; i += Team::kLanes) {
        double* row = factor + lower(i, 0);
        double sum = row[k];
        for (Index j = 0; j < k; ++j) sum -= row[j] * top[j];
        row[k] = sum * inverse;
      }
      team.wait();
      if (team.lane == 0) top[k] = pivot;
    }
    return team.sum(!valid) == 0;
  }

  // In place of `prepare`, takes margins that a library has ordered and factorised.
  template <class T, class Team = OneLane>
  WG_INLINE void adopt(const T* means, const T* L, const Team& team = {}) {
    for (Index i = team.lane; i < count; i += Team::kLanes) mean[i] = means[i];
    each_lower(team, count, [&](Index i, Index k) { factor[lower(i, k)] = L[i * count + k]; });
  }

  // In place of `pull_back`, leaves the rest of the chain rule to that library.
  template <class T, class Team = OneLane>
  WG_INLINE void hand_back(const double* grad_mean, const double* grad_factor, double scale,
                           T* grad_means, T* grad_L, const Team& team = {}) const {
    for (Index i = team.lane; i < count; i += Team::kLanes)
      grad_means[i] = T(scaled_sum(grad_mean[i], scale));
    for (Index i = 0; i < count; ++i) {
      for (Index k = team.lane; k < count; k += Team::kLanes)
        grad_L[i * count + k] = k <= i ? T(scaled_sum(grad_factor[lower(i, k)], scale)) : T(0);
    }
  }

  // From the gradients of `mean` and `factor` (which it overwrites) to those of M and Q.
  template <class T, class Team = OneLane>
  WG_INLINE void pull_back(const double* grad_mean, double* grad_factor, Index y, T* grad_M,
                           T* grad_Q, const Team& team = {}) const {
    const Index q = count + 1;
    for (Index k = count - 1; k >= 0; --k) {  // the factorisation, in reverse
      const double* top = factor + lower(k, 0);
      double* grad_top = grad_factor + lower(k, 0);
      const double inverse = top[k] > 0 ? 1 / top[k] : 0.0;
      double grad_pivot = grad_top[k];
      for (Index i = count - 1; i >= k; --i) {
        const double* row = factor + lower(i, 0);
        double* by_row = grad_factor + lower(i, 0);
        const double grad_sum = k == i ? grad_pivot * (0.5 * inverse) : by_row[k] * inverse;
        grad_pivot = k == i ? grad_sum : grad_pivot - grad_sum * row[k];
        for (Index j = team.lane; j < k; j += Team::kLanes) {
          by_row[j] -= grad_sum * top[j];
          grad_top[j] -= grad_sum * row[j];
        }
      }
      team.wait();
      for (Index i = k + team.lane; i < count; i += Team::kLanes)
        grad_factor[lower(i, k)] = k == i ? grad_pivot : grad_factor[lower(i, k)] * inverse;
    }
    team.wait();
    double mean_total = 0, total = 0;
    for (Index i = team.lane; i < count; i += Team::kLanes) {
      double row = 0;
      for (Index k = 0; k < count; ++k) {
        const double share = (i == k ? 1.0 : 0.5) * grad_factor[k < i ? lower(i, k) : lower(k, i)];
        grad_Q[rival[i] * q + rival[k]] = T(share);
        row += share;
      }
      grad_Q[rival[i] * q + y] = grad_Q[y * q + rival[i]] = T(-row);
      grad_M[rival[i]] = T(-gain * grad_mean[i]);
      total += row, mean_total += grad_mean[i];
    }
    total = team.sum(total), mean_total = team.sum(mean_total);
    if (team.lane == 0) grad_Q[y * q + y] = T(total), grad_M[y] = T(gain * mean_total);
    if (gain > 1) undo_gain(grad_Q, team);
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
// steps[i] is a Step<V>.
template <class Steps, class Word>
WG_INLINE auto walk(const Margins& margins, Steps steps, Word word) {
  using V = decltype(steps[0].score);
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
template <class Steps, class V, class AddMean, class AddFactor>
WG_INLINE void walk_back(const Margins& margins, Steps steps, V grad_log_weight, AddMean add_mean,
                         AddFactor add_factor) {
  for (Index i = margins.count - 1; i >= 0; --i) {
    V grad_noise = V(0);
    for (Index k = i + 1; k < margins.count; ++k) {
      grad_noise = grad_noise + V(margins.factor[lower(k, i)]) * steps[k].response;
    }
    const double pivot = margins.factor[lower(i, i)];
    const V grad_centre = (grad_log_weight + grad_noise * steps[i].response) * steps[i].hazard *
                          V(pivot > 0 ? 1 / pivot : 0.0);
    steps[i].response = grad_centre;
    add_mean(i, grad_centre);
    for (Index k = 0; k < i; ++k) add_factor(lower(i, k), grad_centre * steps[k].noise);
    add_factor(lower(i, i), -grad_centre * steps[i].score);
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
