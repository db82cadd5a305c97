// P(output y is the largest) for independent outputs N(M_k, D_k):
//
//   P = the integral of d(t) exp(-G(t)),   G(t) = -(the sum over k != y of log N(a_k + b_k t)),
//   a_k = (M_y - M_k) / sigma_k,   b_k = sigma_y / sigma_k.
//
// The integrand is log-concave. Its left side may be nearly a step, so the midpoint rule runs over
// its support in the square root of the distance from the left end. Where an error is rare, 1 - P
// would lose its digits, and the rule runs evenly over the t that make an error. The slopes are
// the same rule's for the integrand's derivatives.
//
// A rival with much less noise than the label makes a step of width 1 / b. Every such step lies
// within a few of its own widths of the left end, since the integrand is zero left of it. So a
// "steep" example has more nodes, whose distances from that end grow geometrically at first and
// evenly later, and these resolve steps of all widths at once.
//
// A Team spreads one example's classes over lanes. It has
//   V                       what one caller holds: a vector, or a number
//   each(f)                 calls f(k) for this caller's classes, V's worth at a time
//   read(row, k, y, other)  from an argument, with `other` for class y and past the end
//   load(at), store(at, x)  on the workspace
//   write(row, k, x)        to a result
//   sum(x), highest(x)      over all the lanes, as a double; every caller gets the same
//   owns(k)                 whether class k is this caller's
#pragma once

#include "arguments.h"

namespace wg {

// The support ends where the integrand has fallen by this many nats.
inline constexpr double kSupportDrop = 16;
// An error is rare if the union bound on it is below this.
inline constexpr double kRareError = 0.01;
inline constexpr double kFarScore = 1e15;
// A class that is behind by this many times both deviations is no rival, and does not shape the
// rule.
inline constexpr double kNoRival = 64;
inline constexpr int kModeSteps = 12, kLeftSteps = 5, kRightSteps = 2;
// An example is steep if some b is above kSteep. A rival's deviation is raised to keep its b
// below kSteepest, which moves P by less than 1e-4.
inline constexpr double kSteep = 4, kSteepest = 16384;
// A steep example's slopes by D cancel to one part in b, so it takes a wider support, and
// kSteepEffort times the nodes, of at least kSteepPoints.
inline constexpr double kSteepDrop = 22;
inline constexpr int kSteepPoints = 32, kSteepEffort = 4;
// Its nodes lie at start + unit * softplus(u), for even u up to kEvenSpan. They begin kFirstOffset
// of the integrand's local width from the start.
inline constexpr double kFirstOffset = 0.1, kEvenSpan = 6;
inline constexpr int kDiagonalArrays = 5;

template <class T, class Team>
class DiagonalExample {
  using V = typename Team::V;
  const Team& team_;
  const DiagonalClassification<T>& in_;
  const T *M_, *D_;
  const Index y_;
  // One entry for each class. A class that is no rival has a = kFarScore and b = 0.
  T *a_, *b_, *hazard_, *mean_hazard_, *mean_hazard_t_;
  T sigma_y_ = 0, least_sigma_ = 0;
  bool rare_ = false, steep_ = false;
  // `a_` holds a + b * origin_, and every t below is measured from there. Near a steep example's
  // step, a + b t would otherwise cancel to rounding.
  double origin_ = 0;

  struct Range {
    double start, end;
  };

  // The midpoint rule over u in (0, 1), for the nodes t(u).
  struct Rule {
    Index points;
    double start, unit;
    double first;  // a steep example's argument of softplus at u = 0
  };

  struct Node {
    double t, slope;  // t(u), and its derivative
  };

  // The log of the integrand, but for a constant, with its slope and minus its second derivative.
  struct Shape {
    double height, slope, curvature;
  };

  WG_INLINE V a(Index k) const { return team_.load(a_ + k); }
  WG_INLINE V b(Index k) const { return team_.load(b_ + k); }
  WG_INLINE V own_sigma(Index k) const { return sqrt(team_.read(D_, k, y_, T(1))); }

  template <class F>
  WG_INLINE double sum(F term) const {
    V total = V(0);
    team_.each([&](Index k) { total = total + term(k); });
    return team_.sum(total);
  }
  template <class F>
  WG_INLINE double highest(F term) const {
    V most = V(-INFINITY);
    team_.each([&](Index k) { most = at_least(most, term(k)); });
    return team_.highest(most);
  }

  WG_INLINE bool is_valid() const {
    if (y_ < 0 || y_ >= in_.classes) return false;
    const double zero_or_nan = sum([&](Index k) {
      const V mean = team_.read(M_, k, -1, T(0)), variance = team_.read(D_, k, -1, T(0));
      return V(0) * at_least(mean, V(0)) + V(0) * sqrt(variance);
    });
    return zero_or_nan == 0;
  }

  // Fills a and b. False if a rival with no noise is level with a label that has none, or ahead.
  WG_INLINE bool prepare() {
    sigma_y_ = sqrt(D_[y_]);
    least_sigma_ = sigma_y_ / T(kSteepest);
    const V own_mean = V(at_least(M_[y_], kLowest<T>)), far = V(kFarScore);
    const double certain_winners = sum([&](Index k) {
      const V gap = own_mean - team_.read(M_, k, y_, T(-INFINITY));
      const V sigma = at_least(own_sigma(k), V(least_sigma_));
      const auto noisy = sigma > V(0);
      const auto matters = noisy & (gap < V(kNoRival) * (V(sigma_y_) + sigma));
      const V score = select(matters, at_least(at_most(gap / sigma, far), -far), far);
      team_.store(a_ + k, score);
      team_.store(b_ + k, select(score < far, V(sigma_y_) / sigma, V(0)));
      return select(noisy, V(0), select(gap > V(0), V(0), V(1)));
    });
    return certain_winners == 0;
  }

  // Moves the origin to about t, and returns how far it moved.
  WG_INLINE double move_origin(double t) {
    const T shift = T(t);
    team_.each([&](Index k) { team_.store(a_ + k, a(k) + b(k) * V(shift)); });
    origin_ += shift;
    return shift;
  }

  // With `density` 0, the integrand lacks its factor d(t).
  WG_INLINE Shape shape_at(double t, double density = 1) const {
    V height = V(0), slope = V(0), curvature = V(0);
    team_.each([&](Index k) {
      const V z = a(k) + b(k) * V(t);
      const LogCdf<V> mass = normal_log_cdf(z);
      const V bend = select(z < V(-30), V(1), mass.slope * (mass.slope + z));  // or it would cancel
      height = height + mass.value;
      slope = slope + b(k) * mass.slope;
      curvature = curvature + b(k) * b(k) * bend;
    });
    const double own = density * (origin_ + t);
    return {team_.sum(height) - 0.5 * own * own, team_.sum(slope) - own,
            team_.sum(curvature) + density};
  }

  WG_INLINE double drop() const { return steep_ ? kSteepDrop : kSupportDrop; }
  WG_INLINE int steps(int gentle) const { return steep_ ? 2 * gentle : gentle; }

  // The first point from t on where the integrand is at most `drop` nats below `top`.
  WG_INLINE double left_end(double t, double top, double density) const {
    const V radius = V(sqrt(2 * (drop() - top)));
    const auto wall = [&](Index k) {
      return select(b(k) > V(0), -(radius + a(k)) / b(k), V(-INFINITY));
    };
    t = at_least(t, highest(wall));
    for (int i = 0; i < steps(kLeftSteps); ++i) {  // on the fall's root, which is nearly straight
      const Shape at = shape_at(t, density);
      const double fallen = top - at.height;
      if (fallen > drop() && at.slope > 0) t += 2 * (fallen - sqrt(fallen * drop())) / at.slope;
    }
    return t;
  }

  // How many of its deviations the margin over rival k lies above zero.
  WG_INLINE V margin(Index k) const { return a(k) / sqrt(V(1) + b(k) * b(k)); }

  // In the plane of t and its own noise, a rival wins beyond a line. The rule covers the part of
  // each such half plane that lies inside a circle.
  WG_INLINE Range over_errors() const {
    const double nearest = at_most(-highest([&](Index k) { return -margin(k); }), double(kFarTail));
    const double radius = sqrt(nearest * nearest + 2 * drop());
    const double end = highest([&](Index k) {
      const V z = at_most(margin(k), V(radius));
      const V chord = sqrt((V(radius) - z) * (V(radius) + z));
      const V reach = (chord - z * b(k)) / sqrt(V(1) + b(k) * b(k));
      return select(z < V(radius), reach, V(-radius));
    });
    const double start = steep_ ? left_end(-radius, 0, 0) : -radius;
    return {start, at_least(end, start + 1)};
  }

  // The slope is convex, so Newton's method climbs to the mode from the left. The curvature falls
  // from left to right, which brackets both ends: far in the tail, rounding is all that their
  // steps see.
  WG_INLINE Range over_support() {
    const auto lone_mode = [&](Index k) { return -a(k) * b(k) / (V(1) + b(k) * b(k)); };
    double mode = at_least(highest(lone_mode), 0.0);
    if (steep_) mode -= move_origin(mode);
    Shape top{};
    for (int i = 0; i <= steps(kModeSteps); ++i) {
      if (i > 0) mode += top.slope / top.curvature;
      top = shape_at(mode);
    }
    const double widest = sqrt(2 * drop()), width = widest / sqrt(top.curvature);

    double right = width;
    for (int i = 0; i < kRightSteps; ++i) {
      const Shape at = shape_at(mode + right);
      if (at.slope < 0) right += (top.height - at.height - drop()) / at.slope;
      right = at_most(at_least(right, width), widest);
    }
    return {at_most(left_end(mode - width, top.height, 1), mode), mode + right};
  }

  WG_INLINE Rule choose_rule() {
    rare_ = sum([&](Index k) { return normal_cdf(-margin(k)); }) < kRareError;
    steep_ = highest([&](Index k) { return b(k); }) > kSteep;
    const Range range = rare_ ? over_errors() : over_support();
    const double length = range.end - range.start;
    if (!steep_) return {in_.points, range.start, length, 0};
    const double start = range.start - move_origin(range.start);
    const double finest = kFirstOffset / sqrt(shape_at(start).curvature);
    const double unit = at_least(length / kEvenSpan, finest);
    const Index points = in_.points < kSteepPoints ? kSteepPoints : in_.points;
    return {kSteepEffort * points, start, unit, log(finest / unit)};
  }

  WG_INLINE Node node_at(const Rule& rule, double u) const {
    if (steep_) {
      const double span = kEvenSpan - rule.first, power = exp(rule.first + span * u);
      return {rule.start + rule.unit * log_one_plus(power), rule.unit * span * power / (1 + power)};
    }
    if (rare_) return {rule.start + rule.unit * u, rule.unit};
    return {rule.start + rule.unit * (u * u), rule.unit * 2 * u};
  }

  // log P. With `slopes`, it leaves the means of each hazard, and of t times it, under the
  // integrand, and `scale` turns them from sums to those means.
  WG_INLINE double integrate(const Rule& rule, bool slopes, double& scale) const {
    // Left of a steep example's nodes, a rival is sure to win.
    double misses = steep_ ? normal_cdf(origin_ + node_at(rule, 0).t) : 0;
    double scaled = 0, peak = -INFINITY;
    team_.each([&](Index k) {
      team_.store(mean_hazard_ + k, V(0));
      team_.store(mean_hazard_t_ + k, V(0));
    });
    const double step = 1 / double(rule.points);
    for (Index i = 0; i < rule.points; ++i) {
      const Node node = node_at(rule, (double(i) + 0.5) * step);
      const double t = node.t;
      const double log_product = sum([&](Index k) {
        const LogCdf<V> mass = normal_log_cdf(a(k) + b(k) * V(t));
        team_.store(hazard_ + k, mass.slope);
        return mass.value;
      });
      const double log_mass = log(node.slope * step) - 0.5 * square(origin_ + t) - kLogSqrt2Pi;
      if (rare_) misses -= exp(log_mass) * expm1(log_product);
      // Sums are kept over e^peak, the largest weight so far.
      const double log_weight = log_mass + log_product, fall = exp(-abs(log_weight - peak));
      const double shrink = log_weight > peak ? fall : 1, weight = log_weight > peak ? 1 : fall;
      peak = at_least(peak, log_weight);
      scaled = scaled * shrink + weight;
      if (!slopes) continue;
      team_.each([&](Index k) {
        const V share = V(weight) * team_.load(hazard_ + k);
        team_.store(mean_hazard_ + k, V(shrink) * team_.load(mean_hazard_ + k) + share);
        team_.store(mean_hazard_t_ + k, V(shrink) * team_.load(mean_hazard_t_ + k) + V(t) * share);
      });
    }
    const double log_p = rare_ ? log_one_plus(-misses) : at_most(peak + log(scaled), 0.0);
    scale = rare_ ? exp(peak - log_p) : 1 / scaled;
    return log_p;
  }

  // A variance that is zero, or that was raised, has the slope 0.
  WG_INLINE void write_slopes(double scale, T* grad_M, T* grad_D) const {
    const auto inverse = [&](Index k) {
      const V sigma = at_least(own_sigma(k), V(least_sigma_));
      return select(sigma > V(0), V(1) / sigma, V(0));
    };
    // The slopes by the variances' logs come first, since those never overflow.
    V grad_own_mean = V(0), grad_own_log = V(0), steepest = V(0);
    team_.each([&](Index k) {
      const V grad_a = V(scale) * team_.load(mean_hazard_ + k);
      const V grad_b = V(scale) * team_.load(mean_hazard_t_ + k);
      const V grad_log =
          select(own_sigma(k) > V(least_sigma_), V(-0.5) * (grad_a * a(k) + grad_b * b(k)), V(0));
      team_.store(hazard_ + k, grad_log);
      team_.write(grad_M, k, -grad_a * inverse(k));
      grad_own_mean = grad_own_mean + grad_a * inverse(k);
      grad_own_log = grad_own_log + V(0.5) * (grad_b + V(origin_) * grad_a) * b(k);
      steepest = at_least(steepest, sqrt(abs(grad_log)) * inverse(k));
    });
    const double mean_total = team_.sum(grad_own_mean), log_total = team_.sum(grad_own_log);
    const double own_inverse = sigma_y_ > 0 ? 1 / double(sigma_y_) : 0;
    const double root = at_least(team_.highest(steepest), sqrt(abs(log_total)) * own_inverse);
    const double shrink = at_most(1.0, sqrt(kLargestSlope<T>) / root);
    team_.each([&](Index k) {
      const V factor = V(shrink) * inverse(k);
      team_.write(grad_D, k, team_.load(hazard_ + k) * factor * factor);
    });
    if (!team_.owns(y_)) return;
    grad_M[y_] = T(mean_total);
    grad_D[y_] = T(log_total * (shrink * own_inverse) * (shrink * own_inverse));
  }

  WG_INLINE void fill_slopes(T value, T* grad_M, T* grad_D) const {
    team_.each([&](Index k) {
      team_.write(grad_M, k, V(value));
      team_.write(grad_D, k, V(value));
    });
  }

 public:
  // `workspace` holds kDiagonalArrays arrays, `stride` apart.
  WG_INLINE DiagonalExample(const Team& team, const DiagonalClassification<T>& in, Index row,
                            T* workspace, Index stride)
      : team_(team),
        in_(in),
        M_(in.M + row * in.classes),
        D_(in.D + row * in.classes),
        y_(in.target[row]),
        a_(workspace),
        b_(workspace + stride),
        hazard_(workspace + 2 * stride),
        mean_hazard_(workspace + 3 * stride),
        mean_hazard_t_(workspace + 4 * stride) {}

  // The result. `grad_M` and `grad_D` are this example's rows, or null.
  WG_INLINE T run(T* grad_M, T* grad_D) {
    if (!is_valid()) {
      if (grad_M) fill_slopes(T(NAN), grad_M, grad_D);
      return T(NAN);
    }
    if (!prepare()) {
      if (grad_M) fill_slopes(T(0), grad_M, grad_D);
      return in_.log_correct ? T(-INFINITY) : T(1);
    }
    const Rule rule = choose_rule();
    double scale;
    const double log_p = integrate(rule, grad_M != nullptr, scale);
    if (grad_M) write_slopes(in_.log_correct ? scale : -exp(log_p) * scale, grad_M, grad_D);
    return T(in_.log_correct ? log_p : abs(expm1(log_p)));
  }
};

}  // namespace wg
