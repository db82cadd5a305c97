// A task owns a range of examples, and the lanes of a vector are lattice points. Two classes need
// one point only, which is walked in scalar float64.
#include "cpu/tiles.h"
#include "math/orthant.h"

namespace wg::cpu {
namespace {

// What differs between a vector of points and the one scalar point.
template <class V>
struct Points {
  using Word = Words<Scalar<V>, V::size / kLanes<Scalar<V>>>;
  static constexpr Index size = V::size;
  static Word numbers(Index first) { return Word::ramp(first); }
  static V first_lanes(Index count, V x, V otherwise) {
    return select(V::ramp() < V(count), x, otherwise);
  }
  static double total(V x) { return sum(x); }
  static double highest(V x) { return wg::highest(x); }
};

template <>
struct Points<double> {
  using Word = std::uint32_t;
  static constexpr Index size = 1;
  static Word numbers(Index first) { return Word(first); }
  static double first_lanes(Index, double x, double) { return x; }
  static double total(double x) { return x; }
  static double highest(double x) { return x; }
};

// From this many classes on, a vector for each entry of the factor would not stay in the cache.
constexpr Index kManyClasses = 64;

template <class T, class V>
class Example {
  using P = Points<V>;
  const Classification<T>& in_;
  Index count_ = in_.classes - 1, size_ = count_ + lower(count_, 0);
  std::vector<Index> rival_;
  std::vector<double> values_, grad_values_;  // the means, then the factor
  std::vector<std::uint32_t> shift_;
  std::vector<Step<V>> steps_;
  std::vector<V> grad_;  // grad_values_ for each lane; empty with many classes
  Margins margins_{count_, rival_.data(), values_.data(), values_.data() + count_};

  WG_INLINE void add(Index i, V gradient) {
    if (grad_.empty())
      grad_values_[i] += P::total(gradient);
    else
      grad_[i] = grad_[i] + gradient;
  }

  void scale_gradients(double factor) {
    for (V& lanes : grad_) lanes = lanes * V(factor);
    for (double& total : grad_values_) total *= factor;
  }

  // Tallies every point and, if `gradient`, leaves the result's gradients in grad_values_.
  __attribute__((noinline)) Tally integrate(Index row, bool gradient) {
    for (Index i = 0; i + 1 < count_; i += 4)
      lattice_shifts(*in_.seed, in_.first_example + row, i, count_, shift_.data());
    if (gradient) {
      grad_values_.assign(size_, 0);
      if (in_.classes < kManyClasses) grad_.assign(size_, V(0));
    }
    Tally tally;
    for (Index first = 0; first < in_.points; first += P::size) {
      using Word = typename P::Word;
      const Word numbers = P::numbers(first);
      const auto word = [&](Index i) {
        return numbers * Word(std::uint32_t(in_.steps[i])) + Word(shift_[i]);
      };
      const V walked = walk(margins_, steps_.data(), word);
      tally.misses -= P::total(P::first_lanes(in_.points - first, expm1(walked), V(0)));
      const V log_weight = P::first_lanes(in_.points - first, walked, V(-INFINITY));
      const double peak = P::highest(log_weight);
      if (peak == -INFINITY) continue;
      if (peak > tally.peak) {
        const double shrink = std::exp(tally.peak - peak);
        tally.scaled *= shrink, tally.peak = peak;
        if (first > 0) scale_gradients(shrink);
      }
      const V weight = exp(log_weight - V(tally.peak));
      tally.scaled += P::total(weight);
      if (gradient) {
        walk_back(
            margins_, steps_.data(), weight, [&](Index i, V g) { add(i, g); },
            [&](Index i, V g) { add(count_ + i, g); });
      }
    }
    const double scale = tally.gradient_scale(in_.points, in_.log_correct);
    for (std::size_t i = 0; i < grad_.size(); ++i) grad_values_[i] = P::total(grad_[i]);
    for (double& total : grad_values_) total = scaled_sum(total, scale);
    return tally;
  }

 public:
  explicit Example(const Classification<T>& in)
      : in_(in), rival_(count_), values_(size_), shift_(count_), steps_(count_) {}

  void run_factored(Index row, T* out, Pair<T> slopes) {
    const Index square = count_ * count_;
    margins_.adopt(in_.M + row * count_, in_.Q + row * square);
    const Tally tally = integrate(row, slopes.first);
    out[row] = T(tally.result(in_.points, in_.log_correct));
    if (!slopes.first) return;
    margins_.hand_back(grad_values_.data(), grad_values_.data() + count_, 1,
                       slopes.first + row * count_, slopes.second + row * square);
  }

  void run(Index row, T* out, Pair<T> slopes) {
    if (in_.factored) return run_factored(row, out, slopes);
    const Index q = in_.classes;
    const bool valid = margins_.prepare(in_.M + row * q, in_.Q + row * q * q, in_.target[row]);
    const Tally tally = valid ? integrate(row, slopes.first) : Tally{};
    out[row] = valid ? T(tally.result(in_.points, in_.log_correct)) : T(NAN);
    if (!slopes.first) return;
    T *grad_M = slopes.first + row * q, *grad_Q = slopes.second + row * q * q;
    if (!valid) {
      std::fill_n(grad_M, q, T(NAN));
      std::fill_n(grad_Q, q * q, T(NAN));
      return;
    }
    margins_.pull_back(grad_values_.data(), grad_values_.data() + count_, in_.target[row], grad_M,
                       grad_Q);
  }
};

}  // namespace

template <class T>
void Kernels<T>::error_probability(const Classification<T>& in, T* out, Pair<T> slopes) const {
  const Index tasks = useful_threads(threads, in.rows * in.classes * (in.points + 16), 4096);
  parallel(tasks, [&](Index task) {
    const auto sweep = [&](auto&& example) {
      const Range rows = share(in.rows, tasks, task);
      for (Index row = rows.begin; row < rows.end; ++row) example.run(row, out, slopes);
    };
    if (in.classes <= 2) return sweep(Example<T, double>(in));
    // A walk is one long chain, so more points at once cost little more.
    if constexpr (is_single<T>) {
      if (in.points > Wide<T>::size) return sweep(Example<T, Vec<T, 4>>(in));
    }
    sweep(Example<T, Wide<T>>(in));
  });
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace wg::cpu
