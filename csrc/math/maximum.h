// The mean and variance of the largest of three or more independent Gaussians.
//
// Take a leader A, with distribution function F, and let R(x) be the chance that any other exceeds
// x:
//
//   E[max - E A] = the integral of F R,   E[(max - E A)^2] = Var A + the integral of 2 (x - E A) F
//   R.
//
// The leader is the variable whose range begins furthest right. Every other one then lies left of
// there, or has its rise within a few of its own deviations of there. So Gauss-Legendre nodes whose
// distances from that point grow geometrically resolve large and small deviations at once. The
// gradient follows the nodes as they move.
#pragma once

#include "arguments.h"

namespace wg {

inline constexpr double kLeftReach = 4, kRightReach = 5.5;  // of a variable's range, in deviations
// The nodes are even over this many of the leader's deviations, plus this share of their range.
inline constexpr double kEvenDeviations = 8, kEvenShareOfRange = 0.001;
inline constexpr double kNeverLargest = -1e30;  // the mean of padding
inline constexpr int kMostMaximumNodes = 96;

// Calls f(tap, offset) for each tap of a window. The offset is into the plane, or -1 for padding.
template <class F>
WG_INLINE void each_tap(const WindowAxis (&axes)[3], const Index (&place)[3], F f) {
  const auto [d, h, w] = axes;
  Index tap = 0;
  for (Index i = 0, z = d.first(place[0]); i < d.taps; ++i, z += d.dilation) {
    for (Index j = 0, y = h.first(place[1]); j < h.taps; ++j, y += h.dilation) {
      const bool inside = d.holds(z) && h.holds(y);
      for (Index k = 0, x = w.first(place[2]); k < w.taps; ++k, x += w.dilation)
        f(tap++, inside && w.holds(x) ? (z * h.size + y) * w.size + x : Index(-1));
    }
  }
}

// each(f) calls f(tap, mean, variance) for every variable. `skips(mask)` may tell that no lane
// holds.
template <class V, class Each, class Skips>
class Maximum {
  using T = Scalar<V>;
  const Each each_;
  const Skips skips_;
  const T *nodes_, *weights_;
  const int count_;
  // `leader_` and `furthest_`, whose range ends furthest right, are taps.
  V leader_ = V(0), furthest_ = V(0), mean_ = V(kNeverLargest), variance_ = V(0), sigma_ = V(0);
  V poison_ = V(0), start_, length_, contested_, unit_, span_, rise_ = V(0), second_ = V(0);
  // At each node: its distance from the start of the leader's range, R, and 1 - R.
  V x_[kMostMaximumNodes], above_[kMostMaximumNodes], below_[kMostMaximumNodes];

  struct Step {
    V z, below, above, density;
  };
  // A variable with no noise, or that is far behind, lies left of every node.
  struct Variable {
    V centre, inverse;
    WG_INLINE Step at(V x) const {
      const V z = (x - centre) * inverse;
      const Tail<V> tail = normal_tail(at_most(abs(z), V(kFarTail)));
      const auto right = z > V(0);
      return {z, select(right, V(1) - tail.mass, tail.mass),
              select(right, tail.mass, V(1) - tail.mass), tail.density * inverse};
    }
  };
  template <class Mask>
  static WG_INLINE Variable variable(Mask counts, V centre, V sigma) {
    return {select(counts, centre, V(-kFarTail)), V(1) / select(counts, sigma, V(1))};
  }
  WG_INLINE Variable leader() const { return variable(sigma_ > V(0), start_, sigma_); }
  WG_INLINE V dx(int n) const { return (x_[n] + unit_) * span_ * V(weights_[n]) * contested_; }

  // Calls f(tap, variable) for each other variable that counts.
  template <class F>
  WG_INLINE void each_rival(F f) const {
    each_([&](Index tap, V mean, V variance) {
      const V sigma = select(leader_ == V(tap), V(0), sqrt(variance));
      const V centre = at_least(mean, V(kNeverLargest)) - mean_ + start_;
      const auto counts = (sigma > V(0)) & (centre + V(2 * kRightReach) * sigma > V(0));
      if (!skips_(counts)) f(tap, variable(counts, centre, sigma));
    });
  }

  WG_INLINE void place_nodes() {
    V edge = V(-INFINITY);
    each_([&](Index tap, V given, V variance) {
      const V mean = at_least(given, V(kNeverLargest)), sigma = sqrt(variance);
      const V own = mean - V(kLeftReach) * sigma;
      const auto ahead = own > edge;
      edge = select(ahead, own, edge), leader_ = select(ahead, V(tap), leader_);
      mean_ = select(ahead, mean, mean_), variance_ = select(ahead, variance, variance_);
      poison_ = poison_ + V(0) * (at_most(mean, V(0)) + sigma);
    });
    sigma_ = sqrt(variance_), start_ = V(kLeftReach) * sigma_, length_ = V(0);
    each_([&](Index tap, V mean, V variance) {
      const V centre = at_least(mean, V(kNeverLargest)) - mean_ + start_;
      const V end = select(leader_ == V(tap), V(0), centre + V(kRightReach) * sqrt(variance));
      furthest_ = select(end > length_, V(tap), furthest_),
      length_ = select(end > length_, end, length_);
    });
    contested_ = select(length_ > V(0), V(1), V(0));
    length_ = select(length_ > V(0), length_, V(1));
    unit_ = V(kEvenDeviations) * sigma_ + V(kEvenShareOfRange) * length_;
    span_ = log_one_plus(length_ / unit_);
  }

 public:
  // `rule` has `count` nodes on (0, 1), and then their weights.
  WG_INLINE Maximum(Each each, Skips skips, const T* rule, int count)
      : each_(each), skips_(skips), nodes_(rule), weights_(rule + count), count_(count) {
    place_nodes();
    for (int n = 0; n < count_; ++n)
      x_[n] = unit_ * expm1(span_ * V(nodes_[n])), above_[n] = V(0), below_[n] = V(1);
    each_rival([&](Index, const Variable& rival) {
      for (int n = 0; n < count_; ++n) {
        const Step step = rival.at(x_[n]);
        above_[n] = above_[n] + below_[n] * step.above, below_[n] = below_[n] * step.below;
      }
    });
    const Variable own = leader();
    for (int n = 0; n < count_; ++n) {
      const V mass = own.at(x_[n]).below * above_[n] * dx(n);
      rise_ = rise_ + mass, second_ = second_ + (x_[n] - start_) * mass;
    }
  }

  WG_INLINE V mean() const { return mean_ + rise_ + poison_; }
  WG_INLINE V variance() const {
    return at_least(variance_ + V(2) * second_ - square(rise_), V(0)) + poison_;
  }

  // Calls add(tap, gradient by its mean, gradient by its variance), up to twice for each tap.
  template <class Add>
  WG_INLINE void pull_back(V grad_mean, V grad_variance, Add add) {
    grad_mean = grad_mean + poison_, grad_variance = grad_variance + poison_;
    const V by_rise = grad_mean - V(2) * grad_variance * rise_;
    const Variable own = leader();
    V by_start = V(-2) * grad_variance * rise_, by_sigma = V(0), by_unit = V(0), by_span = V(0);
    // From here on, `above_` has the gradient by each node, and `below_` that by the log of 1 - R.
    for (int n = 0; n < count_; ++n) {
      const Step step = own.at(x_[n]);
      const V by_mass = by_rise + V(2) * grad_variance * (x_[n] - start_), width = dx(n);
      const V mass = step.below * above_[n] * width,
              push = by_mass * step.density * above_[n] * width;
      const V stretch = by_mass * mass / (x_[n] + unit_);
      by_start = by_start - push, by_sigma = by_sigma - push * step.z;
      by_unit = by_unit + stretch, by_span = by_span + by_mass * mass;
      above_[n] = V(2) * grad_variance * mass + push + stretch;
      below_[n] = -by_mass * step.below * below_[n] * width;
    }
    V by_centres = V(0);
    each_rival([&](Index tap, const Variable& rival) {
      V by_centre = V(0), by_width = V(0);
      for (int n = 0; n < count_; ++n) {
        const Step step = rival.at(x_[n]);
        const V push = below_[n] * step.density / step.below;
        above_[n] = above_[n] + push, by_centre = by_centre - push;
        by_width = by_width - push * step.z;
      }
      by_centres = by_centres + by_centre;
      add(tap, by_centre, V(0.5) * by_width * rival.inverse);
    });
    by_span = by_span / span_;
    for (int n = 0; n < count_; ++n) {
      by_unit = by_unit + above_[n] * (x_[n] / unit_);
      by_span = by_span + above_[n] * (x_[n] + unit_) * V(nodes_[n]);
    }
    by_unit = by_unit - by_span * (length_ / unit_) / (unit_ + length_);
    const V by_length = by_span / (unit_ + length_) + V(kEvenShareOfRange) * by_unit;
    by_centres = by_centres + by_length;
    by_sigma = by_sigma + V(kLeftReach) * (by_start + by_centres) + V(kEvenDeviations) * by_unit;
    each_([&](Index tap, V mean, V variance) {
      const auto leads = leader_ == V(tap);
      const V by_end = select(furthest_ == V(tap), by_length, V(0)) + poison_;
      const V by_own = select(leads, by_sigma, V(kRightReach) * by_end);
      const V by_mean = select(leads, grad_mean - by_centres, by_end);
      add(tap, select(mean < V(kNeverLargest), V(0), by_mean),
          select(variance > V(0), V(0.5) * by_own / sqrt(variance), poison_) +
              select(leads, grad_variance, V(0)));
    });
  }
};

}  // namespace wg
