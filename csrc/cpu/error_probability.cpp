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

// The points' gradients are summed in a `Sum`: a V, whose lanes are added at the end, or a double.
template <class T, class V, class Sum = V>
class Example {
  using P = Points<V>;
  const Classification<T>& in_;
  Index count_ = in_.classes - 1, size_ = count_ + lower(count_, 0);
  std::vector<Index> rival_;
  std::vector<double> values_, by_values_;  // the means, then the factor
  std::vector<std::uint32_t> shift_;
  std::vector<Step<V>> steps_;
  std::vector<Sum> by_;
  Margins margins_{count_, rival_.data(), values_.data(), values_.data() + count_};

  void add(Index i, V gradient) {
    if constexpr (std::is_same_v<Sum, V>)
      by_[i] = by_[i] + gradient;
    else
      by_[i] += P::total(gradient);
  }

  // Tallies every point and, if `gradient`, sums their gradients in by_.
  Tally integrate(Index row, bool gradient) {
    for (Index i = 0; i + 1 < count_; i += 4)
      lattice_shifts(*in_.seed, in_.first_example + row, i, count_, shift_.data());
    if (gradient) by_.assign(size_, Sum(0));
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
        for (Index i = 0; gradient && first > 0 && i < size_; ++i) by_[i] = by_[i] * Sum(shrink);
      }
      const V weight = exp(log_weight - V(tally.peak));
      tally.scaled += P::total(weight);
      if (gradient) {
        walk_back(
            margins_, steps_.data(), weight, [&](Index i, V g) { add(i, g); },
            [&](Index i, V g) { add(count_ + i, g); });
      }
    }
    return tally;
  }

 public:
  explicit Example(const Classification<T>& in)
      : in_(in),
        rival_(count_),
        values_(size_),
        by_values_(size_),
        shift_(count_),
        steps_(count_) {}

  void run_factored(Index row, T* out, Pair<T> slopes) {
    const Index square = count_ * count_;
    margins_.adopt(in_.M + row * count_, in_.Q + row * square);
    const Tally tally = integrate(row, slopes.first);
    out[row] = T(tally.result(in_.points, in_.log_correct));
    if (!slopes.first) return;
    for (Index i = 0; i < size_; ++i) by_values_[i] = Points<Sum>::total(by_[i]);
    margins_.hand_back(by_values_.data(), by_values_.data() + count_,
                       tally.gradient_scale(in_.points, in_.log_correct),
                       slopes.first + row * count_, slopes.second + row * square);
  }

  void run(Index row, T* out, Pair<T> slopes) {
    if (in_.factored) return run_factored(row, out, slopes);
    const Index q = in_.classes;
    const bool valid = margins_.prepare(in_.M + row * q, in_.Q + row * q * q, in_.target[row]);
    const Tally tally = valid ? integrate(row, slopes.first) : Tally{};
    out[row] = valid ? T(tally.result(in_.points, in_.log_correct)) : T(NAN);
    if (!slopes.first) return;
    T *by_M = slopes.first + row * q, *by_Q = slopes.second + row * q * q;
    if (!valid) {
      std::fill_n(by_M, q, T(NAN));
      std::fill_n(by_Q, q * q, T(NAN));
      return;
    }
    const double scale = tally.gradient_scale(in_.points, in_.log_correct);
    for (Index i = 0; i < size_; ++i) by_values_[i] = scale * Points<Sum>::total(by_[i]);
    margins_.pull_back(by_values_.data(), by_values_.data() + count_, in_.target[row], by_M, by_Q);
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
    if (in.classes >= kManyClasses) return sweep(Example<T, Vec<T, 4>, double>(in));
    // A walk is one long chain, so more points at once cost little more.
    if constexpr (is_single<T>) {
      if (in.points > Wide<T>::size) return sweep(Example<T, Vec<T, 4>>(in));
    }
    sweep(Example<T, Wide<T>>(in));
  });
}

template struct Kernels<WG_REAL>;

}  // namespace wg::cpu
