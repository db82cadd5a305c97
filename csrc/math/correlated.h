// Averages of the softmax p over fixed points, for correlated Gaussian logits F.
//
// One loop serves the loss, the probabilities and their gradient. It takes the points a tile at a
// time, each with its mirror image, and the lanes of a Team are points.
//
// Gradients by the covariance come from Price's theorem: half the mean Hessian by F. That estimates
// the true gradient. The derivative of the sum itself would let training fit the points. With u the
// gradient by F, the Hessian is diag(u) - c (u p^T + p u^T), where c is 1/2 for the loss and 1 for
// a weighted sum of p. Its rows sum to 0, so the label's entries, or the leader's, follow from the
// others, and a small loss keeps its digits.
//
// Rare events take tilted points: for a vector g, the means move by Q g, and a point with the noise
// n has the weight exp(offset - g n). widegauss/formulas/tilts.py chooses g.
#pragma once

#include "arguments.h"
#include "math/cholesky.h"

namespace wg {

// How many tiles a gradient needs, and the tilts of every class. A plain average needs one.
inline constexpr Index kGradientTiles = 2, kTiltedTiles = 4;

// The scratch memory of one Team, as offsets in numbers.
struct CorrelatedLayout {
  Index pairs;         // in a tile
  Index stride, line;  // of an array over the classes, and of one over a tile's points
  Index tiles, by_point, projections, factor, hessian, size;
  static constexpr Index kArrays = 4, kPointArrays = 3;

  // `tile_size` is about how many numbers a tile should hold. `count` of them are needed.
  template <class T>
  CorrelatedLayout(const CorrelatedLogits<T>& in, Index tile_size, Index count) {
    const Index q = in.classes, fit = tile_size / (2 * q) / kMostLanes * kMostLanes;
    const Index turns = ceil_div(in.pairs, fit < kMostLanes ? kMostLanes : fit);
    pairs = padded_for_lanes(ceil_div(in.pairs, turns));
    // Rows that are a power of two apart would share the sets of a cache.
    stride = padded_for_lanes(q) + 16, line = 2 * pairs + (pairs > kMostLanes ? 16 : 0);
    tiles = (kArrays + (in.D ? 0 : kCholeskyArrays)) * stride;
    by_point = tiles + count * q * line;
    projections = by_point + kPointArrays * line;
    factor = projections + (in.D ? in.rank * line : 0);
    hessian = factor + (in.D ? 0 : q * stride);
    size = padded_for_lanes(hessian + (in.D ? 0 : q * q));
  }
};

template <class T, class Team>
class CorrelatedExample {
  using V = typename Team::V;
  static constexpr Index kHessianRows = 20;  // at a time, of a lower triangle

  const Team& team_;
  const CorrelatedLogits<T>& in_;
  const CorrelatedLayout& layout_;
  const Index row_, q_, rank_;
  const T *M_, *Q_, *D_;  // with D, Q is the factor
  T* memory_;
  std::int32_t* list_;
  // For each class: its mean and own deviation, and two sums over the points.
  T *mean_, *sigma_, *sum_, *product_sum_;
  Block<T> p_, u_;  // [classes, points]; p_ holds the noise at first
  T *scale_, *weight_,
      *centre_;       // for each point: 1 / sum of exponentials, and u = weight (g - centre) p
  Index width_ = 0;   // this tile's pairs, padded
  Index label_ = -1;  // the class that the others are measured against

  template <class F>
  WG_INLINE void each_vector(F f) const {
    for (Index n = 0; n < 2 * width_; n += Team::kSize) f(n);
  }
  WG_INLINE T sum_all(V x) const { return team_.sum(team_.sum_warps(x)); }
  WG_INLINE T highest_all(V x) const { return team_.highest(team_.highest_warps(x)); }
  WG_INLINE Block<T> columns() const { return {memory_ + layout_.factor, layout_.stride}; }

  // False if a mean is NaN or +inf, if all are -inf, or if the covariance is none.
  WG_INLINE bool prepare() {
    V most = V(-INFINITY), faults = V(0);
    team_.each(q_, [&](Index k) {
      const V m = team_.read(M_, k, q_, T(-INFINITY));
      const V sigma = D_ ? sqrt(team_.read(D_, k, q_, T(0))) : V(0);
      most = at_least(most, m);
      faults = select((m < V(INFINITY)) & (sigma < V(INFINITY)), faults, V(1));
      team_.store(sigma_ + k, sigma);
      team_.store(sum_ + k, V(0)), team_.store(product_sum_ + k, V(0));
    });
    team_.each(D_ ? q_ * rank_ : 0, [&](Index i) {
      faults = select(abs(team_.read(Q_, i, q_ * rank_, T(0))) < V(INFINITY), faults, V(1));
    });
    const T top = highest_all(most);
    if (sum_all(faults) > 0 || top == T(-INFINITY)) return false;
    V leader = V(-INFINITY);
    team_.each(q_, [&](Index k) {
      const V m = team_.read(M_, k, q_, T(-INFINITY)) - V(top);
      team_.store(mean_ + k, m);
      leader = at_least(leader, select(m == V(0), team_.index(k), V(-INFINITY)));
    });
    label_ = Index(highest_all(leader));
    team_.wait();
    const Block<T> arrays{memory_ + CorrelatedLayout::kArrays * layout_.stride, layout_.stride};
    return D_ || CentredCholesky<T, Team>{team_, q_, mean_, Q_, arrays, list_, columns()}.run();
  }

  // Fills p_ with the noise of the pairs from `first` on, and weight_ with their weights.
  WG_INLINE void draw(Index first) {
    const Index left = in_.pairs - first, stride = in_.normals.row_stride;
    width_ = left < layout_.pairs ? padded_for_lanes(left) : layout_.pairs;
    const View<T> factor = D_ ? View<T>{Q_, rank_, 1} : View<T>{columns().data, 1, layout_.stride};
    team_.wait();
    team_.multiply(factor, q_, rank_, {in_.normals.data + first, stride}, width_, p_);
    team_.wait();
    team_.each_row(q_, [&](Index k) {
      // Classes that share a row of normals start at different places in it.
      const std::uint32_t own = std::uint32_t(k), rows = std::uint32_t(in_.own_rows);
      const T* normals = D_ ? &in_.normals(rank_ + own % rows, 0) : nullptr;
      Index at = D_ ? first + own / rows : 0;
      for (Index n = 0; n < width_; n += Team::kSize, at += Team::kSize) {
        V noise = team_.load(p_[k] + n);
        if (D_) {
          while (at >= in_.pairs) at -= in_.pairs;
          noise = noise + V(sigma_[k]) * team_.load(normals + at);
        }
        team_.store(p_[k] + n, noise), team_.store(p_[k] + width_ + n, -noise);
      }
    });
    team_.each(width_, [&](Index n) {
      const V weight = select(team_.index(n) < V(left), V(T(0.5) / T(in_.pairs)), V(0));
      team_.store(weight_ + n, weight), team_.store(weight_ + width_ + n, weight);
    });
    team_.wait();
  }

  // What one vector of points gives, over the largest exponential.
  struct Exponentials {
    V top, own_logit, own, rivals;
    V dot;  // of `along` with the rivals' exponentials
  };

  // Turns the noise into exp(mean + noise - top), with 0 for the label.
  template <bool Dot>
  WG_INLINE Exponentials exponentiate(Index n, const T* along) const {
    const auto logit = [&](Index k) { return V(mean_[k]) + team_.load(p_[k] + n); };
    const V own_logit = logit(label_);
    V top = own_logit, rivals = V(0), dot = V(0);
    team_.each_row(q_, [&](Index k) { top = at_least(top, logit(k)); });
    top = team_.highest_warps(top);
    team_.each_row(q_, [&](Index k) {
      const V power = k == label_ ? V(0) : exp(logit(k) - top);
      team_.store(p_[k] + n, power);
      rivals = rivals + power;
      if constexpr (Dot) dot = dot + V(along[k] - along[label_]) * power;
    });
    return {top, own_logit, exp(own_logit - top), team_.sum_warps(rivals),
            Dot ? team_.sum_warps(dot) : dot};
  }

  // Scales p_ to probabilities, and adds u and u p to each class's sums. Without `grad`, g - centre
  // is 1.
  WG_INLINE void add_classes(const T* grad, bool keep) const {
    team_.wait();
    team_.each_row(q_, [&](Index k) {
      V sum = V(0), product = V(0);
      each_vector([&](Index n) {
        const V p = team_.load(p_[k] + n) * team_.load(scale_ + n);
        V u = team_.load(weight_ + n) * p;
        if (grad) u = u * (V(grad[k] - grad[label_]) - team_.load(centre_ + n));
        if (keep) team_.store(p_[k] + n, p), team_.store(u_[k] + n, u);
        sum = sum + u, product = product + u * p;
      });
      const T first = team_.sum(sum), second = team_.sum(product);
      if (team_.is_first_lane()) sum_[k] += first, product_sum_[k] += second;
    });
    team_.wait();
  }

  // Adds (left right^T) A to `out`, where A is the factor less its label's row.
  WG_INLINE void add_times_factor(Block<T> left, Block<T> right, T* out) const {
    const Block<T> projections{memory_ + layout_.projections, layout_.line};
    team_.multiply({Q_, 1, rank_}, rank_, q_, right, 2 * width_, projections);
    team_.wait();
    each_vector([&](Index n) {
      V total = V(0);
      team_.each_row(q_, [&](Index k) { total = total + team_.load(right[k] + n); });
      total = team_.sum_warps(total);
      team_.each_row(rank_, [&](Index i) {
        team_.store(projections[i] + n,
                    team_.load(projections[i] + n) - V(Q_[label_ * rank_ + i]) * total);
      });
    });
    team_.wait();
    team_.add_dots(left, q_, projections, rank_, 2 * width_, {out, rank_});
    team_.wait();
  }

  // Adds this tile's u p^T: to the workspace for a full Q, or times the factor to `grad_Q`.
  WG_INLINE void add_outer_products(bool symmetric, T* grad_Q) const {
    if (D_) {
      add_times_factor(u_, p_, grad_Q);
      if (!symmetric) add_times_factor(p_, u_, grad_Q);
      return;
    }
    for (Index k = 0; k < q_; k += kHessianRows) {
      const Index end = k + kHessianRows < q_ ? k + kHessianRows : q_;
      team_.add_dots({u_[k], u_.stride}, end - k, p_, symmetric ? end : q_, 2 * width_,
                     {memory_ + layout_.hessian + k * q_, q_});
    }
  }

  WG_INLINE CorrelatedGradient<T> own_rows(const CorrelatedGradient<T>& all) const {
    if (!all.M) return all;
    return {all.M + row_ * q_, all.Q + row_ * q_ * rank_, D_ ? all.D + row_ * q_ : nullptr};
  }
  WG_INLINE void fill(T value, T* to, Index count) const {
    if (to) team_.each(count, [&](Index i) { team_.write(to, i, count, V(value)); });
  }
  WG_INLINE void fill(T value, const CorrelatedGradient<T>& grad) const {
    fill(value, grad.M, q_), fill(value, grad.Q, q_ * rank_), fill(value, grad.D, q_);
  }
  WG_INLINE void clear_outer_products(const CorrelatedGradient<T>& grad) const {
    fill(0, D_ ? grad.Q : memory_ + layout_.hessian, q_ * rank_);
  }

  // `own_variance` is the gradient by the label's entry of D.
  WG_INLINE void write_gradient(bool symmetric, T own_variance,
                                const CorrelatedGradient<T>& grad) const {
    const Index y = label_;
    team_.wait();
    V total = V(0);
    team_.each(q_, [&](Index k) { total = total + team_.load(sum_ + k); });
    const T own_mean = -sum_all(total);
    team_.each_item(q_, [&](Index k) {
      grad.M[k] = k == y ? own_mean : sum_[k];
      if (D_)
        grad.D[k] = k == y ? own_variance : sum_[k] / 2 - product_sum_[k] / (symmetric ? 2 : 1);
    });
    const T* outer = memory_ + layout_.hessian;
    team_.each_row(q_, [&](Index k) {
      T* row = grad.Q + k * rank_;
      if (D_) {
        for (Index i = 0; i < rank_; i += Team::kSize) {
          const auto at = [&](const T* from) { return team_.read(from, i, rank_, T(0)); };
          team_.write(row, i, rank_,
                      V(sum_[k]) * (at(Q_ + k * rank_) - at(Q_ + y * rank_)) - at(row));
        }
        return;
      }
      team_.each_in_row(q_, [&](Index j) {
        const T across = outer[j * q_ + k];
        const T both =
            symmetric ? (j < k ? outer[k * q_ + j] : across) : outer[k * q_ + j] + across;
        row[j] = ((j == k ? sum_[k] : 0) - both) / 2;
      });
    });
    team_.wait();
    // The label's row is 0 so far, and becomes minus the sum of the others.
    team_.each(rank_, [&](Index i) {
      V others = V(0);
      for (Index k = 0; k < q_; ++k)
        others = others + team_.read(grad.Q + k * rank_, i, rank_, T(0));
      team_.write(grad.Q + y * rank_, i, rank_, -others);
    });
    if (D_) return;
    team_.wait();
    V corner = V(0);
    team_.each(q_, [&](Index k) { corner = corner + team_.read(grad.Q + y * q_, k, q_, T(0)); });
    const T own = -sum_all(corner);
    team_.each_item(q_, [&](Index k) { grad.Q[k * q_ + y] = k == y ? own : grad.Q[y * q_ + k]; });
  }

  // Adds each class's probability, on the points that are tilted for it, to `out`. Row k of
  // `tilts.powers` has the exponentials of its moved means, so one product gives every denominator.
  WG_INLINE void add_tilted(const Tilts<T>& tilts, T* out) const {
    const Block<T> dots{p_[2 * q_], p_.stride}, totals{p_[3 * q_], p_.stride};
    each_vector([&](Index n) {
      V top = V(-INFINITY);
      team_.each_row(q_, [&](Index k) { top = at_least(top, team_.load(p_[k] + n)); });
      top = team_.highest_warps(top);
      team_.each_row(q_,
                     [&](Index k) { team_.store(u_[k] + n, exp(team_.load(p_[k] + n) - top)); });
    });
    team_.wait();
    team_.multiply({tilts.direction, q_, 1}, q_, q_, p_, width_, dots);
    team_.multiply({tilts.powers, q_, 1}, q_, q_, u_, 2 * width_, totals);
    team_.wait();
    team_.each_row(q_, [&](Index k) {
      V sum = V(0);
      each_vector([&](Index n) {
        const V dot = n < width_ ? team_.load(dots[k] + n) : -team_.load(dots[k] + n - width_);
        const V total = at_least(team_.load(totals[k] + n), V(kLeastNormal<T>));
        const V p = V(tilts.powers[k * (q_ + 1)]) * (team_.load(u_[k] + n) / total);
        sum = sum + team_.load(weight_ + n) * p * exp(at_most(V(tilts.offset[k]) - dot, V(80)));
      });
      const T part = team_.sum(sum);
      if (team_.is_first_lane()) out[k] += part;
    });
    team_.wait();
  }

  // Every warp has the same vector, and one writes it.
  WG_INLINE void keep(T* to, V x) const {
    team_.each_row(1, [&](Index) { team_.store(to, x); });
  }

 public:
  // `list` has room for an index of each class.
  WG_INLINE CorrelatedExample(const Team& team, const CorrelatedLogits<T>& in, Index row,
                              const CorrelatedLayout& layout, T* memory, std::int32_t* list)
      : team_(team),
        in_(in),
        layout_(layout),
        row_(row),
        q_(in.classes),
        rank_(in.rank),
        M_(in.M + row * q_),
        Q_(in.Q + row * q_ * rank_),
        D_(in.D ? in.D + row * q_ : nullptr),
        memory_(memory),
        list_(list),
        mean_(memory),
        sigma_(memory + layout.stride),
        sum_(memory + 2 * layout.stride),
        product_sum_(memory + 3 * layout.stride),
        p_{memory + layout.tiles, layout.line},
        u_{p_[q_], layout.line},
        scale_(memory + layout.by_point),
        weight_(scale_ + layout.line),
        centre_(weight_ + layout.line) {}

  // M has been moved by the tilt already. `slopes` may be null.
  WG_INLINE T cross_entropy(const Labels& labels, const Tilts<T>& tilts,
                            const CorrelatedGradient<T>& slopes) {
    const CorrelatedGradient<T> grad = own_rows(slopes);
    const T *tilt = tilts.direction + row_ * q_, offset = tilts.offset[row_];
    const Index label = labels.target[row_];
    const bool ignored = label == labels.ignore_index;
    if (ignored || label < 0 || label >= q_ || !prepare()) {
      fill(ignored ? T(0) : T(NAN), grad);
      return ignored ? T(0) : T(NAN);
    }
    label_ = label;
    if (grad.M) clear_outer_products(grad);
    V loss = V(0), own_variance = V(0);
    for (Index first = 0; first < in_.pairs; first += layout_.pairs) {
      draw(first);
      each_vector([&](Index n) {
        V dot = V(0);
        team_.each_row(q_, [&](Index k) { dot = dot + V(tilt[k]) * team_.load(p_[k] + n); });
        const V weight =
            team_.load(weight_ + n) * exp(at_most(V(offset) - team_.sum_warps(dot), V(80)));
        const Exponentials at = exponentiate<false>(n, nullptr);
        const V scale = V(1) / (at.own + at.rivals);
        const V own_loss = at.top - at.own_logit + log_one_plus(at.rivals + (at.own - V(1)));
        loss = loss + select(weight > V(0), weight * own_loss, V(0));
        own_variance = own_variance + weight * (at.rivals * scale) * (at.own * scale);
        keep(scale_ + n, scale), keep(weight_ + n, weight);
      });
      if (!grad.M) continue;
      add_classes(nullptr, true);
      add_outer_products(true, grad.Q);
    }
    if (grad.M) write_gradient(true, team_.sum(own_variance) / 2, grad);
    return team_.sum(loss);
  }

  WG_INLINE void probabilities(const Tilts<T>& tilts, const SoftmaxAverages<T>& out) {
    const Index at = row_ * q_;
    T *p = out.plain + at, *squares = out.square + at,
      *tilted = out.tilted ? out.tilted + at : nullptr;
    const bool valid = prepare();
    fill(valid ? T(0) : T(NAN), tilted, q_);
    if (!valid) return fill(T(NAN), p, q_), fill(T(NAN), squares, q_);
    V own = V(0), own_square = V(0);
    for (Index first = 0; first < in_.pairs; first += layout_.pairs) {
      draw(first);
      if (tilted)
        add_tilted({tilts.direction + at * q_, tilts.offset + at, tilts.powers + at * q_}, tilted);
      each_vector([&](Index n) {
        const Exponentials sums = exponentiate<false>(n, nullptr);
        const V scale = V(1) / (sums.own + sums.rivals), share = sums.own * scale;
        own = own + team_.load(weight_ + n) * share;
        own_square = own_square + team_.load(weight_ + n) * share * share;
        keep(scale_ + n, scale);
      });
      add_classes(nullptr, false);
    }
    const T first = team_.sum(own), second = team_.sum(own_square);
    team_.each_item(q_, [&](Index k) {
      p[k] = k == label_ ? first : sum_[k], squares[k] = k == label_ ? second : product_sum_[k];
    });
  }

  // From the gradient by the mean of p to those by M and the covariance.
  WG_INLINE void pull_back(const T* incoming, const CorrelatedGradient<T>& out) {
    const T* grad_p = incoming + row_ * q_;
    const CorrelatedGradient<T> grad = own_rows(out);
    if (!prepare()) return fill(T(NAN), grad);
    clear_outer_products(grad);
    V own_variance = V(0);
    for (Index first = 0; first < in_.pairs; first += layout_.pairs) {
      draw(first);
      each_vector([&](Index n) {
        const Exponentials at = exponentiate<true>(n, grad_p);
        const V scale = V(1) / (at.own + at.rivals), centre = at.dot * scale;
        own_variance = own_variance + team_.load(weight_ + n) * centre * (at.own * scale) *
                                          ((at.own - at.rivals) * scale);
        keep(scale_ + n, scale), keep(centre_ + n, centre);
      });
      add_classes(grad_p, true);
      add_outer_products(false, grad.Q);
    }
    write_gradient(false, team_.sum(own_variance) / 2, grad);
  }
};

}  // namespace wg
