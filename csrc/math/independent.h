// The expected softmax of independent Gaussian logits, and each class's chance to lead.
//
// With H_k the distribution function of logit k (see math/logit_curves.h), and h_k its density,
//
//   p_k = the integral of h_k times every other H_j,
//   E cross-entropy = the integral of H_y (1 - the product of every other H_j).
//
// The second has no cancellation, so a small loss keeps its digits. All slopes are the exact
// derivatives of the rule's sum, with its nodes held still.
//
// The rule starts where the product of all H is negligible. A class that is still rising there
// lies within its own reach of the start, so narrow steps are near it and only wide ones are far.
// The nodes are therefore a sinh of even ones. The lanes of a Team are nodes for a "near" class,
// which takes a whole curve. The "far" ones only add to one series, with classes in the lanes.
#pragma once

#include "arguments.h"
#include "math/logit_curves.h"
#include "math/team.h"

namespace wg {

struct Resolution {
  double drop;         // how many nats the integrand falls before the rule ends
  double quiet_reach;  // log(2 drop)
  double spacing;      // of the nodes, for a Gumbel variable alone
};
// The coarse one errs by about 1e-4. The fine one is for float64, and for logits with no noise to
// speak of, which then get the plain softmax to rounding.
WG_INLINE constexpr Resolution resolution(bool fine) {
  return fine ? Resolution{30, 4.0943445622221, 0.28} : Resolution{8.5, 2.833213344056216, 0.8};
}
inline constexpr double kQuiet = 1e-4;
// A class that is this far left of the start has a chance under 1e-38, and does not shape the rule.
inline constexpr double kLiveDeviations = 13, kLiveNats = 90;
// A class is far if its series' growth is under the first, which errs by 0.003 in its log p. Above
// the second, a variance would overflow the series.
inline constexpr double kSeriesLimit = 3, kSeriesVariance = 30;
// The nodes are about even over this share of the widest class's range, and at least this far.
inline constexpr double kEvenShare = 0.65, kLeastEven = 7;
// For the chance to lead, a variance is raised to this share of the largest, and to the second
// number. That shares out a tie. A raised variance has the slope 0.
inline constexpr double kLeastShare = 0x1p-28, kLeastVariance = 1e-30;
// A label that lies this share of its reach from the start has set it, and has no H left of it.
inline constexpr double kOwnStart = 0.9;
inline constexpr Index kNodeStep = 16;  // their number is a multiple, on every device
inline constexpr double kEuler = 0.5772156649015329, kAbsent = -1e30;

// Near classes go in batches of this many. If one holds them all, their curves are kept.
template <class T, int Batch, int Lanes>
struct NearBatch {
  static constexpr int kCount = Batch;
  alignas(64) T mean[Batch], weight[Batch], sigma[Batch], inverse[Batch], boost[Batch];
  alignas(64) T powers[kGumbelDegree][Batch];
  alignas(64) T ratios[Batch][3][Lanes];
};

inline constexpr int kIndependentArrays = 4;

template <class T, class Team, class Link, class Batch>
class IndependentExample {
  using V = typename Team::V;
  enum class Job { kLoss, kProbabilities, kPullBack };
  static constexpr T kTiny = kLeastNormal<T>;

  const Team& team_;
  const Index classes_;
  const T *M_, *D_;
  Batch& batch_;
  std::int32_t* near_;
  // The first two have each class's Series. The others have sums, in the order of `near_`.
  T *series_mean_, *series_excess_, *by_mean_, *by_variance_;
  Index label_ = -1, near_count_ = 0, nodes_ = 0;
  bool fine_;
  // Means are measured from top_ + start_, where the rule starts, and then times scale_.
  T top_ = 0, start_ = 0, least_ = 0, scale_ = 1;
  T unit_ = 0, step_ = 0;  // node i is at unit_ sinh((i + 1/2) step_)
  Powers<T> far_, far_weighted_;
  // Going back: the gradient by p, and p. A class's weight is the first, less the leader's and
  // then less its mean under p, times gain_.
  const T *grad_ = nullptr, *p_ = nullptr;
  T leader_ = 0, centre_ = 0, gain_ = 1;

  WG_INLINE V mean(Index k) const {
    return at_least(team_.read(M_, k, classes_, T(-INFINITY)) - V(top_), V(kAbsent));
  }
  WG_INLINE V variance(Index k) const {
    const V D = team_.read(D_, k, classes_, T(0));
    return Link::kSoftmax ? D : at_least(D, V(least_));
  }
  template <class U>
  WG_INLINE U reach(U D) const {
    return Link::reach(D, U(resolution(fine_).drop), U(resolution(fine_).quiet_reach));
  }
  WG_INLINE auto is_live(V m, V D) const {
    const V behind = V(start_) - m - V(Link::kSoftmax ? kLiveNats : 0);
    return behind <= V(kLiveDeviations) * sqrt(D);
  }
  // A probability that was raised to the least positive number has no gradient.
  template <class Read>
  WG_INLINE V weight_by(Read read) const {
    return (select(read(p_) > V(kTiny), read(grad_), V(0)) - V(leader_) - V(centre_)) * V(gain_);
  }
  WG_INLINE V weight(Index k) const {
    return weight_by([&](const T* row) { return team_.read(row, k, classes_, T(0)); });
  }
  WG_INLINE Powers<T> total(const Powers<V>& x) const {
    return {{team_.sum(x.at[0]), team_.sum(x.at[1]), team_.sum(x.at[2])}};
  }
  static WG_INLINE Powers<V> spread(const Powers<T>& x) {
    return {{V(x.at[0]), V(x.at[1]), V(x.at[2])}};
  }

  // False if a mean is NaN or +inf, if all are -inf, or if a variance is negative or not finite.
  WG_INLINE bool find_top() {
    V most = V(-INFINITY), faults = V(0);
    team_.each(classes_, [&](Index k) {
      const V m = team_.read(M_, k, classes_, T(-INFINITY)), D = team_.read(D_, k, classes_, T(0));
      most = at_least(most, m);
      faults = select((m < V(INFINITY)) & (D >= V(0)) & (D < V(INFINITY)), faults, V(1));
    });
    top_ = team_.highest(most);
    return team_.sum(faults) == 0 && top_ > T(-INFINITY);
  }

  // Each class rules out what lies beyond its reach. So do all together: by Jensen's inequality,
  // their logsumexp is at least a Gaussian. It returns how much noise the leading classes have.
  WG_INLINE T find_start() {
    V edge = V(-INFINITY), mass = V(0), noise = V(0), shared = V(0);
    team_.each(classes_, [&](Index k) {
      const V m = mean(k), D = variance(k);
      edge = at_least(edge, m - reach(D));
      if constexpr (Link::kSoftmax) {
        const V share = exp(m);
        mass = mass + share, noise = noise + share * D, shared = shared + share * share * D;
      }
    });
    start_ = team_.highest(edge);
    if constexpr (Link::kSoftmax) {
      const T whole = team_.sum(mass);
      start_ = at_least(start_, log(whole) - reach(team_.sum(shared) / square(whole)));
      return team_.sum(noise);
    }
    return 0;
  }

  WG_INLINE void place_start() {
    const T noise = find_start();
    if constexpr (Link::kSoftmax) {
      if (noise >= T(kQuiet) || fine_) return;
      fine_ = true;
    } else {
      V widest = V(0);
      team_.each(classes_, [&](Index k) {
        widest = at_least(widest, select(is_live(mean(k), variance(k)), variance(k), V(0)));
      });
      least_ = at_least(T(kLeastShare) * team_.highest(widest), T(kLeastVariance));
    }
    find_start();
  }

  WG_INLINE void place_nodes(T widest, T narrowest, T live, T mass) {
    const T drop = T(resolution(fine_).drop), log_count = log(live), sharpness = 1 + 2 * log_count;
    T length = Link::rise(widest, log_count + drop) - start_;
    if (Link::kSoftmax && mass < T(1e30))
      length = at_most(length, log(mass) + Link::rise(widest, drop));
    const auto spacing = [&](T D) {
      return T(resolution(fine_).spacing) * sqrt(T(Link::kSoftmax) + D / sharpness);
    };
    const T even = T(kEvenShare) * (reach(widest) + sqrt(widest * (sharpness - 1)));
    const T per_nat = at_least(even, T(Link::kSoftmax ? kLeastEven : 0)) / spacing(widest);
    const T unit = per_nat * spacing(narrowest), ratio = length / unit;
    const T span = log(ratio + sqrt(at_most(square(ratio), T(1e36)) + 1));
    nodes_ = span < T(100) ? Index(std::ceil(per_nat * span / T(kNodeStep))) * kNodeStep : 0;
    scale_ = Link::kSoftmax ? 1 : 1 / sqrt(widest);  // or a tiny variance's slopes would overflow
    unit_ = unit * scale_, step_ = span / T(nodes_);
  }

  // Lists the near classes, sums the far ones' series, and places the nodes. The label is in
  // neither.
  template <Job job>
  WG_INLINE void sort_classes() {
    V widest = V(0), narrowest = V(-INFINITY), live = V(0), mass = V(0);
    auto far = Powers<V>::zero(), far_weighted = far;
    team_.each(classes_, [&](Index k) {
      const V m = mean(k), D = variance(k);
      const auto counts = is_live(m, D);
      widest = at_least(widest, select(counts, D, V(0)));
      narrowest = at_least(narrowest, select(counts, -D, V(-INFINITY)));
      V is_near = select(counts, V(1), V(0));
      live = live + is_near;
      if constexpr (Link::kSoftmax) {
        const auto tame = D <= V(kSeriesVariance);
        const V power = exp(at_most(m + V(0.5) * D - V(start_), V(80)));
        mass = mass + select(tame, power, is_near * power);
        Series<V> series{power, expm1(at_most(D, V(kSeriesVariance)))};
        const auto is_far = tame & (series.growth() < V(kSeriesLimit));
        series.mean = select(is_far, power, V(0));
        team_.store(series_mean_ + k, series.mean), team_.store(series_excess_ + k, series.excess);
        const V rival = select(team_.index(0) == V(label_ - k), V(0), V(1));
        is_near = select(is_far, V(0), is_near) * rival;
        far.add(rival, series.terms());
        if constexpr (job == Job::kPullBack) far_weighted.add(weight(k), series.terms());
      }
      near_count_ += team_.collect(is_near > V(0), k, near_ + near_count_);
    });
    if constexpr (Link::kSoftmax) far_ = total(far);
    if constexpr (Link::kSoftmax && job == Job::kPullBack) far_weighted_ = total(far_weighted);
    team_.each(near_count_, [&](Index i) {
      team_.store(by_mean_ + i, V(0)), team_.store(by_variance_ + i, V(0));
    });
    place_nodes(team_.highest(widest), -team_.highest(narrowest), team_.sum(live), team_.sum(mass));
    team_.wait();
  }

  // Loads the batch of near classes from `first` on, and returns its size.
  template <Job job>
  WG_INLINE int load_batch(Index first) const {
    const int count =
        int(near_count_ - first < Batch::kCount ? near_count_ - first : Batch::kCount);
    team_.wait();
    team_.each(count, [&](Index i) {
      const auto gather = [&](const T* row) { return team_.gather(row, near_ + first, i, count); };
      const V D = at_least(gather(D_), V(least_)) * V(square(scale_));
      team_.store(batch_.mean + i, (gather(M_) - V(top_) - V(start_)) * V(scale_));
      const Width<V> width = Link::width(D);
      team_.store(batch_.sigma + i, width.sigma), team_.store(batch_.inverse + i, width.inverse);
      if constexpr (Link::kSoftmax) {
        team_.store(batch_.boost + i, width.boost);
        WG_UNROLL
        for (int n = 0; n < kGumbelDegree; ++n) team_.store(batch_.powers[n] + i, width.powers[n]);
      }
      if constexpr (job == Job::kPullBack) team_.store(batch_.weight + i, weight_by(gather));
    });
    team_.wait();
    return count;
  }

  // The product of H over some classes, and 1 less that.
  struct Product {
    V below, above;
    WG_INLINE void include(V own_below, V own_above) {
      above = above + below * own_above, below = below * own_below;
    }
  };
  // The sums over the classes of h / H, alone and times their weights.
  struct Rates {
    V plain, weighted;
  };

  // Leaves each class's derivatives over its H in the batch.
  template <Job job>
  WG_INLINE Product evaluate_batch(int count, V t, Rates& rates) const {
    Product product{V(1), V(0)};
    for (int i = 0; i < count; ++i) {
      Width<T> width{batch_.sigma[i], batch_.inverse[i], batch_.boost[i], {}};
      WG_UNROLL
      for (int n = 0; n < kGumbelDegree; ++n) width.powers[n] = batch_.powers[n][i];
      const Curve<V> at = Link::curve(t - V(batch_.mean[i]), width);
      const V inverse = select(at.below > V(kTiny), V(1) / at.below, V(0));
      product.include(at_least(at.below, V(0)), at_most(at.above, V(1)));
      const V rate = at.density * inverse;
      team_.store(batch_.ratios[i][0], rate);
      if constexpr (job != Job::kProbabilities)
        team_.store(batch_.ratios[i][1], at.slope * inverse);
      if constexpr (job == Job::kPullBack) {
        team_.store(batch_.ratios[i][2], at.bend * inverse);
        rates = {rates.plain + rate, rates.weighted + V(batch_.weight[i]) * rate};
      }
    }
    // Rounding would drop each of a vocabulary's factors that are within 1e-8 of 1.
    return {select(product.above < V(0.5), V(1) - product.above, product.below), product.above};
  }

  // `mass` is each node's weight times the product of all H.
  template <Job job>
  WG_INLINE void add_batch(Index first, int count, V mass, V weighted_rate) const {
    for (int i = 0; i < count; ++i) {
      const auto ratio = [&](int n) { return mass * team_.load(batch_.ratios[i][n]); };
      V by_mean = ratio(0), by_variance = V(0);
      if constexpr (job == Job::kLoss) by_variance = V(-0.5) * ratio(1);
      if constexpr (job == Job::kPullBack) {
        const V own(batch_.weight[i]);
        const V others = weighted_rate - own * team_.load(batch_.ratios[i][0]);
        by_mean = -(ratio(0) * others + own * ratio(1));
        by_variance = V(0.5) * (ratio(1) * others + own * ratio(2));
      }
      const T first_sum = team_.sum(by_mean);
      const T second_sum = job == Job::kProbabilities ? T(0) : team_.sum(by_variance);
      if (team_.is_first_lane())
        by_mean_[first + i] += first_sum, by_variance_[first + i] += second_sum;
    }
  }

  // The label's curve, with `slope` as twice H's derivative by D.
  struct Label {
    T mean, variance;
    Width<T> width;
    Series<T> series;
    bool is_near;

    WG_INLINE Curve<V> at(V t) const {
      if (is_near) {
        const Curve<V> own = Link::curve(t - V(mean), width);
        const V kept = select(own.below > V(kTiny), V(1), V(0));
        return {kept * own.below, at_most(own.above, V(1)), kept * own.density, kept * own.slope,
                V(0)};
      }
      const auto s = Powers<V>::of(exp(at_most(-t, V(10))));
      const auto terms = spread(series.terms());
      const V below = exp(-terms.dot(s));
      return {below, -expm1(-terms.dot(s)), below * terms.rates().dot(s),
              V(-2) * below * spread(series.by_variance()).dot(s), V(0)};
    }
  };

  WG_INLINE Label label() const {
    Label own{M_[label_] - top_ - start_,
              D_[label_],
              Link::width(D_[label_]),
              {series_mean_[label_], series_excess_[label_]}};
    own.is_near =
        own.series.mean == 0 && -own.mean - T(kLiveNats) <= T(kLiveDeviations) * sqrt(own.variance);
    return own;
  }

  // What the nodes add up to, beside the near classes' own sums.
  struct Sums {
    T loss, label_by_mean, label_by_variance;
    T whole;  // going back, the sum of all p before they are scaled to 1
    Powers<T> mass,
        weighted;  // of the powers of s under `mass`, and under it times the weighted rate
  };

  // If the label has the lead, its H is small left of the start, and mirrored nodes sum it there.
  // Otherwise the loss is large, and that part follows from the label's known mean.
  template <Job job>
  WG_INLINE Sums integrate() const {
    constexpr bool kIsLoss = job == Job::kLoss;
    Label own{};
    if constexpr (kIsLoss) own = label();
    const bool leads = own.mean > 1 + T(1.5) * sqrt(own.variance);
    const bool mirrors = leads && own.mean < T(kOwnStart) * reach(own.variance);
    const bool kept = near_count_ <= Batch::kCount;
    const int only = kept ? load_batch<job>(0) : 0;
    V loss = V(0), by_mean = V(0), by_variance = V(0), whole = V(0);
    auto moments = Powers<V>::zero(), weighted = moments;
    for (Index node = 0; node < nodes_; node += Team::kSize) {
      const V place = team_.index(node);
      const V up = exp((at_most(place, V(nodes_)) + V(0.5)) * V(step_)), down = V(1) / up;
      const V t = V(unit_ / 2) * (up - down);
      const V dt = select(place < V(nodes_), V(unit_ * step_ / 2) * (up + down), V(0));
      auto s = Powers<V>::zero();
      Product product{V(1), V(0)};
      Rates rates{V(0), V(0)}, unused = rates;
      if constexpr (Link::kSoftmax) {
        s = Powers<V>::of(exp(-t));
        const V fall = spread(far_).dot(s);
        product = {exp(-fall), -expm1(-fall)};
        if constexpr (job == Job::kPullBack)
          rates = {spread(far_).rates().dot(s), spread(far_weighted_).rates().dot(s)};
      }
      bool vanishes = false;  // as a product of many classes does at the first nodes
      for (Index first = 0; first < near_count_ && !vanishes; first += Batch::kCount) {
        const Product part = evaluate_batch<job>(kept ? only : load_batch<job>(first), t, rates);
        product.include(part.below, part.above);
        vanishes = !kept && team_.highest(product.below) < kTiny;
      }
      V mass = dt * product.below;
      if constexpr (kIsLoss) {
        WG_DEVICE_ROLLED
        for (int mirrored = 0; mirrored <= int(mirrors); ++mirrored) {
          const Curve<V> at = own.at(mirrored ? -t : t);
          const V factor = mirrored ? dt : dt * (leads ? product.above : -product.below);
          loss = loss + (leads ? factor * at.below : dt * (at.below * product.above + at.above));
          by_mean = by_mean - factor * at.density, by_variance = by_variance + factor * at.slope;
          if (!mirrored) mass = mass * at.below;
        }
      }
      moments.add(mass, s), weighted.add(mass * rates.weighted, s);
      whole = whole + mass * rates.plain;
      for (Index first = 0; first < near_count_ && !vanishes; first += Batch::kCount) {
        const int count = kept ? only : load_batch<job>(first);
        if (!kept) evaluate_batch<job>(count, t, unused);
        add_batch<job>(first, count, mass, rates.weighted);
      }
    }
    team_.wait();
    Sums sums{};
    if constexpr (kIsLoss) {
      sums.loss = team_.sum(loss) - (leads ? T(0) : own.mean + T(kEuler));
      sums.label_by_mean = team_.sum(by_mean) - (leads ? 0 : 1);
      sums.label_by_variance = team_.sum(by_variance) / 2;
    }
    if constexpr (Link::kSoftmax) sums.mass = total(moments);
    if constexpr (job == Job::kPullBack)
      sums.weighted = total(weighted), sums.whole = team_.sum(whole);
    return sums;
  }

  // Writes every class's sums, times `factor` and at least `floor`.
  template <Job job>
  WG_INLINE void write(const Sums& sums, T factor, T floor, T* by_mean, T* by_variance) const {
    team_.each(classes_, [&](Index k) {
      V first = V(0), second = V(0);
      if constexpr (Link::kSoftmax) {
        const Series<V> series{team_.load(series_mean_ + k), team_.load(series_excess_ + k)};
        auto by_term = spread(sums.mass);
        if constexpr (job == Job::kPullBack) {
          by_term = Powers<V>::zero();
          by_term.add(weight(k), spread(sums.mass).rates());
          by_term.add(V(-1), spread(sums.weighted));
        }
        first = V(factor) * series.terms().rates().dot(by_term);
        second = V(factor) * series.by_variance().dot(by_term);
      }
      team_.write(by_mean, k, classes_, at_least(first, V(floor)));
      if (job != Job::kProbabilities) team_.write(by_variance, k, classes_, second);
    });
    team_.wait();
    const T mean_factor = job == Job::kPullBack ? factor * scale_ : factor;
    team_.each_item(near_count_, [&](Index i) {
      const Index k = near_[i];
      by_mean[k] = at_least(mean_factor * by_mean_[i], floor);
      if (job == Job::kProbabilities) return;
      const bool is_free = Link::kSoftmax || D_[k] > least_;
      by_variance[k] = is_free ? mean_factor * by_variance_[i] * scale_ : 0;
    });
    team_.wait();
  }

  WG_INLINE void fill(T value, T* first, T* second) const {
    team_.each(classes_, [&](Index k) {
      if (first) team_.write(first, k, classes_, V(value));
      if (second) team_.write(second, k, classes_, V(value));
    });
  }

  template <Job job>
  WG_INLINE Sums run() {
    place_start();
    sort_classes<job>();
    return integrate<job>();
  }

 public:
  // `workspace` holds kIndependentArrays arrays, `stride` apart, and `list` has room for one more.
  WG_INLINE IndependentExample(const Team& team, const IndependentLogits<T>& in, Index row,
                               Batch& batch, Block<T> workspace, std::int32_t* list)
      : team_(team),
        classes_(in.classes),
        M_(in.M + row * in.classes),
        D_(in.D + row * in.classes),
        batch_(batch),
        near_(list),
        series_mean_(workspace[0]),
        series_excess_(workspace[1]),
        by_mean_(workspace[2]),
        by_variance_(workspace[3]),
        fine_(in.fine) {}

  // `slopes` are this example's rows, or null.
  WG_INLINE T cross_entropy(const Labels& labels, Index row, Pair<T> slopes) {
    const auto [grad_M, grad_D] = slopes;
    const Index label = labels.target[row];
    const bool ignored = label == labels.ignore_index;
    if (ignored || label < 0 || label >= classes_ || !find_top()) {
      fill(ignored ? T(0) : T(NAN), grad_M, grad_D);
      return ignored ? T(0) : T(NAN);
    }
    label_ = label;
    const Sums sums = run<Job::kLoss>();
    if (!grad_M) return sums.loss;
    write<Job::kLoss>(sums, 1, T(-INFINITY), grad_M, grad_D);
    if (team_.is_first_lane())
      grad_M[label] = sums.label_by_mean, grad_D[label] = sums.label_by_variance;
    return sums.loss;
  }

  WG_INLINE void probabilities(T* p) {
    if (!find_top()) return fill(T(NAN), p, nullptr);
    const Sums sums = run<Job::kProbabilities>();
    V near = V(0);
    team_.each(near_count_, [&](Index i) { near = near + team_.load(by_mean_ + i); });
    const T whole = team_.sum(near) + (Link::kSoftmax ? far_.rates().dot(sums.mass) : 0);
    write<Job::kProbabilities>(sums, 1 / whole, kTiny, p, nullptr);
  }

  // From the gradient by the probabilities `p` to those by M and D.
  WG_INLINE void pull_back(const T* grad, const T* p, Pair<T> out) {
    const auto [grad_M, grad_D] = out;
    if (!find_top()) return fill(T(NAN), grad_M, grad_D);
    grad_ = grad, p_ = p;
    V leader = V(0), largest = V(1), centre = V(0);
    const auto share = [&](Index k) { return team_.read(p, k, classes_, T(0)); };
    team_.each(classes_, [&](Index k) { leader = select(share(k) > V(0.75), weight(k), leader); });
    leader_ = team_.sum(leader);
    team_.each(classes_, [&](Index k) {
      largest = at_least(largest, abs(weight(k))), centre = centre + weight(k) * share(k);
    });
    gain_ = 1 / sqrt(team_.highest(largest));  // the gradient of a log may be 1e38
    centre_ = team_.sum(centre);
    const Sums sums = run<Job::kPullBack>();
    write<Job::kPullBack>(sums, 1 / (gain_ * sums.whole), T(-INFINITY), grad_M, grad_D);
  }
};

}  // namespace wg
