// What the bindings ask of a device: the arguments of each kernel, on plain pointers.
//
// The bindings check every shape, and allocate every output, contiguous and uninitialised.
// A kernel writes all of each output, even for an empty input; a null output is not wanted.
#pragma once

#include "math/activations.h"
#include "math/adam.h"

namespace wg {

// A read-only matrix with any strides, in elements. A stride of 0 broadcasts.
template <class T>
struct View {
  const T* data;
  Index row_stride, column_stride;
  WG_INLINE const T& operator()(Index row, Index column) const {
    return data[row * row_stride + column * column_stride];
  }
};

// Independent Gaussians before the activation. S is T, or on a GPU a 16-bit type.
template <class S>
struct Hidden {
  View<S> mean, var;  // [rows, units]
  Index rows, units;
  Activation activation;
};

// A layer of independent Gaussian weights.
template <class T>
struct Weights {
  View<T> mean, std;  // [outputs, inputs]
  Index outputs;
};

// A pair of results, or of gradients in the order of the inputs: (mean, var) or (mean, std).
template <class T>
struct Pair {
  T *first, *second;
  // Both are null, or neither.
  WG_INLINE Pair from(Index offset) const {
    return first ? Pair{first + offset, second + offset} : *this;
  }
};

// E[phi], Var[phi] and the slope E[phi'] of each unit, or their gradients. M is T* or View<T>.
template <class M>
struct LayerMoments {
  M mean, variance, slope;
};

template <class T>
struct OutputGradient {
  const T* M;  // [rows, outputs]
  const T* Q;  // [rows, outputs] if diagonal; else [rows, outputs, outputs], holding G + G^T
  bool diagonal;
};

// A layer in the downward pass of deep_moments. The response G is [rows, outputs, units], or if it
// is `shared`, [outputs, units]. The slopes may have null data.
template <class T>
struct Responses {
  View<T> variance, slope;  // [rows, units]
  const T* response;
  Index row_stride, output_stride;  // of G, whose units are dense
  Index rows, outputs, units;
  bool shared, diagonal;
};

template <class T>
struct ResponseGradient {
  T *variance, *slope, *response;
};

template <class T>
struct Classification {
  const T *M, *Q;  // [rows, classes] and [rows, classes, classes]
  const Index* target;
  Index rows, classes;
  const Index* seed;
  const Index* steps;  // [classes - 2] lattice steps, each below 2^32
  Index points;        // 1 for two classes, where the result is exact
  bool log_correct;    // log P(correct) in place of P(error)
  // M and Q, and their slopes, are the margins' means and Cholesky factor, of size classes - 1.
  // There is no target.
  bool factored = false;
  Index first_example = 0;  // the number of row 0, which sets its lattice's shift
};

// Outputs that are independent of each other.
template <class T>
struct DiagonalClassification {
  const T *M, *D;  // [rows, classes]
  const Index* target;
  Index rows, classes, points;
  bool log_correct;
};

// A row has the loss 0 if its label is `ignore_index`, and NaN if it is otherwise out of range.
struct Labels {
  const Index* target;
  Index ignore_index;
};

template <class T>
struct IndependentLogits {
  const T *M, *D;  // [rows, classes]
  Index rows, classes;
  bool fine;  // take the nodes that float64 calls for
};

// If D is null, Q is the covariance and `rank` is `classes`. Otherwise that is Q Q^T + diag(D).
template <class T>
struct CorrelatedLogits {
  const T *M, *Q, *D;  // [rows, classes], [rows, classes, rank] and [rows, classes]
  Index rows, classes, rank;
  // A row for each column of the factor, and then `own_rows` for D. Each has `pairs` numbers, and
  // goes round again for kMostLanes more.
  View<T> normals;
  Index pairs, own_rows;
};

template <class T>
struct CorrelatedGradient {
  T *M, *Q, *D;
};

// See math/correlated.h. The loss has one tilt for each row, and the softmax one for each class.
template <class T>
struct Tilts {
  const T *direction, *offset;  // [tilts, classes] and [tilts]
  const T* powers;              // for the softmax: the moved means' exponentials, at any scale
};

// Each is [rows, classes]: the means of p and of its square, and of p on each class's tilted
// points.
template <class T>
struct SoftmaxAverages {
  T *plain, *square, *tilted;
};

// How windows lie along an axis of `size` entries.
struct WindowAxis {
  Index size, windows, taps, stride, padding, dilation;
  WG_INLINE Index first(Index window) const { return window * stride - padding; }
  WG_INLINE bool holds(Index place) const { return 0 <= place && place < size; }
};

template <class T>
struct Pooling {
  const T *mean, *var;  // [planes, depth, height, width]
  Index planes;
  WindowAxis axes[3];
  const T* rule;  // `nodes` nodes on (0, 1), and then their weights
  int nodes;

  WG_INLINE Index plane_size() const { return axes[0].size * axes[1].size * axes[2].size; }
  WG_INLINE Index windows() const { return axes[0].windows * axes[1].windows * axes[2].windows; }
  WG_INLINE Index taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  // A window's plane, and its place along each axis.
  WG_INLINE Index locate(Index window, Index (&place)[3]) const {
    WG_UNROLL
    for (int axis = 2; axis >= 0; --axis)
      place[axis] = window % axes[axis].windows, window /= axes[axis].windows;
    return window;
  }
};

// The four arguments of gaussian_kl. Each is contiguous (stride 1) or one number (stride 0).
template <class T>
struct KlOperands {
  const T* data[4];  // mean, std, prior_mean, prior_std
  Index stride[4];
  Index size;
};

// One tensor of a network's weights, whose deviation is prior_std * exp(log_std_ratio).
template <class T>
struct GaussianTensor {
  const T *mean, *log_std_ratio, *prior_mean;  // contiguous; a fixed deviation has a null ratio
  const T* prior_std;                          // one number
  Index size;
  Pair<T> grad;  // going back, the gradients of the mean and of the ratio, if there is one
};

// A parameter and its state, all contiguous. Only a mean has a prior.
template <class T>
struct AdamTensor {
  T *value, *average, *square;
  const T *grad, *prior_mean, *prior_std;
  Index size;
  AdamRates<T> rates;
  KlRole role;
};

template <class T>
struct KlInversion {
  const T *risk, *budget;  // [size]
  Index size;
  bool single;  // round up to a float32, whatever T is
  // With `examples` > 0 this is the training objective, and `budget` holds the KL.
  double cost = 0;
  Index examples = 0;
};

// Which draws to make: see math/philox.h. `first_draw` is a multiple of 4.
struct Draws {
  const Index* seed;
  Index stream, first_example, first_unit, first_draw, count;
};

}  // namespace wg
