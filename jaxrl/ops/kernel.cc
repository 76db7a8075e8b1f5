// Convolutions and dense layers for CPUs: the forward pass and both gradients, as XLA FFI calls.
//
// All three are one matrix product. A matrix is a pointer and two tables of offsets, so an image's
// patches are read where they lie, and a transposition swaps the tables. Each sum is taken in an
// order that only the shapes decide, so the number of threads never changes a result.

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <functional>
#include <initializer_list>
#include <memory>
#include <thread>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;
using Index = int64_t;
using std::min;

// A tile of ROWS x VECTORS sums stays in registers.
#if defined(__AVX512F__)
constexpr int LANES = 16, VECTORS = 4;
#elif defined(__AVX__)
constexpr int LANES = 8, VECTORS = 2;
#elif defined(__aarch64__)
constexpr int LANES = 4, VECTORS = 4;
#else
constexpr int LANES = 4, VECTORS = 2;
#endif
constexpr int ROWS = 6, PANEL = LANES * VECTORS;
constexpr Index DEPTH = 256, WIDTH = 128;  // of a block of the right factor, which stays in cache
constexpr Index HEIGHT = 480;              // the most rows in a task, which stay in cache too
constexpr Index SHARE = 1 << 18;           // fewer multiplications are not worth a task

typedef float Vector __attribute__((vector_size(4 * LANES), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

Vector load(const float* place) {
  Vector x;
  std::memcpy(&x, place, sizeof x);
  return x;
}
void store(float* place, Vector x) { std::memcpy(place, &x, sizeof x); }
Index parts(Index size, Index part) { return (size + part - 1) / part; }
Index round_up(Index size, Index part) { return parts(size, part) * part; }

// ---- Matrices

struct Axis {
  Index size, stride;
};

// The offsets of all places along nested axes, the last of which runs fastest.
std::vector<Index> offsets(std::initializer_list<Axis> axes) {
  Index total = 1, filled = 1;
  for (Axis axis : axes) total *= axis.size;
  std::vector<Index> table(total);
  for (auto axis = std::rbegin(axes); axis != std::rend(axes); filled *= axis++->size) {
    const auto [size, stride] = *axis;
    if (filled == 1)  // the same, in a loop that is vectorised
      for (Index i = 1; i < size; i++) table[i] = i * stride;
    else
      for (Index i = 1; i < size; i++)
        for (Index j = 0; j < filled; j++) table[i * filled + j] = table[j] + i * stride;
  }
  return table;
}

struct Span {
  const Index* at;
  Index size;
  Span(const Index* at, Index size) : at(at), size(size) {}
  Span(const std::vector<Index>& table) : Span(table.data(), table.size()) {}
  Span cut(Index from, Index most) const { return {at + from, min(most, size - from)}; }
  // Whether the places follow one another. It is only asked of tables that rise.
  bool adjacent() const { return at[size - 1] - at[0] == size - 1; }
};

// Element (i, j) is data[rows.at[i] + columns.at[j]].
struct Matrix {
  float* data;
  Span rows, columns;
  Matrix transposed() const { return {data, columns, rows}; }
  Matrix with_rows(Index from, Index n) const { return {data, rows.cut(from, n), columns}; }
  Matrix with_columns(Index from, Index n) const { return {data, rows, columns.cut(from, n)}; }
  float* row(Index i) const { return data + rows.at[i]; }
};

// ---- The product

// c = a b, or c += a b, for M rows of a and a packed panel of b that is N vectors wide.
template <int M = ROWS, int N = VECTORS>
void tile(const Matrix& a, const Vector* panel, const Matrix& c, bool add) {
  if constexpr (M > 1)
    if (c.rows.size < M) return tile<M - 1, N>(a, panel, c, add);
  if constexpr (N > 1)
    if (c.columns.size <= N / 2 * LANES) return tile<M, N / 2>(a, panel, c, add);
  const float* rows[M];
  for (int m = 0; m < M; m++) rows[m] = a.row(m);
  Vector sums[M][N] = {};
#pragma GCC unroll 4
  for (Index k = 0; k < a.columns.size; k++, panel += VECTORS)
#pragma GCC unroll 6
    for (int m = 0; m < M; m++)
#pragma GCC unroll 4
      for (int n = 0; n < N; n++) sums[m][n] += rows[m][a.columns.at[k]] * panel[n];

  const bool whole = c.columns.size == N * LANES && c.columns.adjacent();
  float spilled[M][N * LANES];
#pragma GCC unroll 6
  for (int m = 0; m < M; m++) {
    float* place = whole ? c.row(m) + c.columns.at[0] : spilled[m];
#pragma GCC unroll 4
    for (int n = 0; n < N; n++, place += LANES)
      store(place, add && whole ? load(place) + sums[m][n] : sums[m][n]);
  }
  if (whole) return;
  for (int m = 0; m < M; m++)
    for (Index j = 0; j < c.columns.size; j++) {
      float& place = c.row(m)[c.columns.at[j]];
      place = add ? place + spilled[m][j] : spilled[m][j];
    }
}

// Copies b into panels of [depth, PANEL], with zeros after its last column.
void pack(const Matrix& b, Vector* panels) {
  const Index depth = b.rows.size, whole = b.columns.adjacent() ? b.columns.size / PANEL : 0;
  for (Index k = 0; k < depth && whole; k++)
    for (Index p = 0; p < whole; p++)
      for (int n = 0; n < VECTORS; n++)
        panels[(p * depth + k) * VECTORS + n] =
            load(b.row(k) + b.columns.at[0] + p * PANEL + n * LANES);
  for (Index p = whole; p * PANEL < b.columns.size; p++) {
    const Span columns = b.columns.cut(p * PANEL, PANEL);
    float* panel = reinterpret_cast<float*>(panels + p * depth * VECTORS);
    if (columns.size < PANEL) std::fill_n(panel, depth * PANEL, 0.f);
    for (Index j = 0; j < columns.size; j++)
      for (Index k = 0; k < depth; k++) panel[k * PANEL + j] = b.row(k)[columns.at[j]];
  }
}

// c = a b on this thread. With `add`, c += a b, and the rows of c may overlap.
void multiply(const Matrix& a, const Matrix& b, const Matrix& c, bool add = false) {
  alignas(64) Vector panels[DEPTH * WIDTH / LANES];
  for (Index k = 0; k < a.columns.size; k += DEPTH)
    for (Index j = 0; j < c.columns.size; j += WIDTH) {
      const Matrix left = a.with_columns(k, DEPTH), block = c.with_columns(j, WIDTH);
      pack(b.with_rows(k, DEPTH).with_columns(j, WIDTH), panels);
      for (Index i = 0; i < c.rows.size; i += ROWS)
        for (Index n = 0; n < block.columns.size; n += PANEL)
          tile(left.with_rows(i, ROWS), panels + n / LANES * left.columns.size,
               block.with_rows(i, ROWS).with_columns(n, PANEL), add || k > 0);
    }
}

// ---- Threads

// Runs tasks 0 to count - 1. The caller works too, and waits only for tasks that have begun, so a
// pool whose threads are all busy cannot block it.
template <class Task>
void in_parallel(ffi::ThreadPool pool, Index count, Index multiplications, const Task& task) {
  const Index helpers = min({pool.num_threads(), count, multiplications / SHARE}) - 1;
  if (helpers < 1) {
    for (Index i = 0; i < count; i++) task(i);
    return;
  }
  struct Counts {
    std::atomic<Index> begun{0}, done{0};
  };
  auto counts = std::make_shared<Counts>();  // a late helper outlives this call
  auto work = [counts, count, &task] {
    for (Index i; (i = counts->begun++) < count; counts->done++) task(i);
  };
  for (Index i = 0; i < helpers; i++) pool.Schedule(decltype(work)(work));
  work();
  while (counts->done < count) std::this_thread::yield();
}

struct Product {  // c = a b
  Matrix a, b, c;
  // The same sums in the same order, with the vectors along the other side of c.
  Product flipped_if(bool flip) const {
    return flip ? Product{b.transposed(), a.transposed(), c.transposed()} : *this;
  }
};

// Computes product(0) to product(count - 1) in blocks, and calls finish(n, block) on each.
template <class Products, class Finish>
void multiply_all(ffi::ThreadPool pool, Index count, Products product, Finish finish) {
  const Product first = product(0);
  const Index rows = first.c.rows.size, columns = first.c.columns.size;
  const Index multiplications = count * rows * first.a.columns.size * columns;
  const Index most = pool.num_threads() > 1 ? 4 * pool.num_threads() : 1;
  const Index blocks = std::clamp<Index>(multiplications / SHARE, 1, most);
  // Columns are split first, since each block of rows packs b again.
  const Index width = min(round_up(parts(columns * count, blocks), 64), WIDTH);
  const Index across = parts(columns, width);
  const Index height = min(round_up(parts(rows, parts(blocks, count * across)), ROWS), HEIGHT);
  const Index down = parts(rows, height);
  in_parallel(pool, count * down * across, multiplications, [&](Index task) {
    const Index n = task / (down * across), i = task / across % down * height;
    const Index j = task % across * width;
    const auto [a, b, c] = product(n);
    const Matrix block = c.with_rows(i, height).with_columns(j, width);
    multiply(a.with_rows(i, height), b.with_columns(j, width), block);
    finish(n, block);
  });
}

void as_it_is(Index, const Matrix&) {}  // the `finish` that does nothing

// ---- Activations

enum Activation : Index { NONE, RELU, ELU, TANH };

// exp(x) - 1, as 2^n exp(r) - 1 with |r| <= ln(2) / 2. Past 20 either way, it stays as at 20.
Vector exp_minus_one(Vector x) {
  constexpr float ROUNDER = 1.5f * (1 << 23) + 127;  // leaves 2^n's exponent in the lowest bits
  const Vector limit = Vector{} + 20;
  x = -limit > x ? -limit : x;
  x = limit < x ? limit : x;
  const Vector shifted = x * 1.44269504f + ROUNDER, power = (Vector)((Bits)shifted << 23);
  const Vector r = x - (shifted - ROUNDER) * 0.693147181f, r2 = r * r;
  const Vector last_terms = r2 * (1.f / 720) + (r * (1.f / 120) + 1.f / 24);  // Taylor's
  return power * (r2 * (r * (1.f / 6) + .5f + r2 * last_terms) + r) + (power - 1);
}

// Each comparison here and above is false for NaN, which so passes through.
template <Activation A>
Vector activated(Vector x) {
  if (A == NONE) return x;
  if (A == RELU) return x < 0 ? Vector{} : x;
  if (A == ELU) return x > 0 ? x : exp_minus_one(x);
  const Vector grown = exp_minus_one(x + x);
  return grown / (grown + 2);
}

template <Activation A>
void add_and_activate(const Matrix& y, float* bias) {
  bias += y.columns.at[0];
  const Index whole = y.columns.size / LANES * LANES, rest = y.columns.size - whole;
  for (Index i = 0; i < y.rows.size; i++) {
    float* row = y.row(i) + y.columns.at[0];
    for (Index j = 0; j < whole; j += LANES)
      store(row + j, activated<A>(load(row + j) + load(bias + j)));
    if (!rest) continue;
    float last[LANES] = {};
    for (Index j = 0; j < rest; j++) last[j] = row[whole + j] + bias[whole + j];
    store(last, activated<A>(load(last)));
    for (Index j = 0; j < rest; j++) row[whole + j] = last[j];
  }
}

// ---- Layers

using Array = ffi::Buffer<ffi::F32, 5>;
using Result = ffi::Result<Array>;

// G independent layers: y [G, B, H', W', F] from x [G, B, H, W, C] and a kernel [G, K, K, C, F].
// A planar x is [G, B, C, H, W]. A dense layer has H = W = K = 1.
struct Layers {
  Array x, kernel, y;
  Index groups, images;
  bool dense;
  std::vector<Index> corners, patch;  // where each patch of x starts, and the places within one
  std::vector<Index> outputs, weights, features;

  Layers(Array x, Array kernel, Array y, Index stride, bool planar) : x(x), kernel(kernel), y(y) {
    const auto in = x.dimensions(), out = y.dimensions();
    const Index height = in[2 + planar], width = in[3 + planar];
    const Index size = kernel.dimensions()[1], channels = kernel.dimensions()[3];
    const Index right = planar ? 1 : channels, down = width * right;
    groups = in[0], images = in[1], dense = height * width == 1;
    corners = offsets(
        {{images, height * width * channels}, {out[2], stride * down}, {out[3], stride * right}});
    patch = offsets({{size, down}, {size, right}, {channels, planar ? height * width : 1}});
    outputs = offsets({{Index(corners.size()), out[4]}});
    weights = offsets({{Index(patch.size()), out[4]}});
    features = offsets({{out[4], 1}});
  }
  float* of_group(Array array, Index g) const {
    return array.typed_data() + g * (array.element_count() / groups);
  }
  // Y = X W
  Matrix X(Index g) const { return {of_group(x, g), corners, patch}; }
  Matrix W(Index g) const { return {of_group(kernel, g), weights, features}; }
  Matrix Y(Index g) const { return {of_group(y, g), outputs, features}; }
};

ffi::Error forward(ffi::ThreadPool pool, Array x, Array kernel, Result y, Index stride, bool planar,
                   Index activation, ffi::BufferR2<ffi::F32> bias) {
  const Layers l(x, kernel, *y, stride, planar);
  const Index features = l.features.size();
  constexpr std::array finish = {add_and_activate<NONE>, add_and_activate<RELU>,
                                 add_and_activate<ELU>, add_and_activate<TANH>};
  multiply_all(
      pool, l.groups, [&](Index g) { return Product{l.X(g), l.W(g), l.Y(g)}; },
      [&](Index g, const Matrix& y) { finish[activation](y, bias.typed_data() + g * features); });
  return ffi::Error::Success();
}

// dW = X' dY. A long sum into a small kernel is cut into slices, which are then added in order.
ffi::Error kernel_gradient(ffi::ThreadPool pool, Array x, Array dy, Result dw, Index stride,
                           bool planar) {
  const Layers l(x, *dw, dy, stride, planar);
  const Index size = l.patch.size() * l.features.size(), total = l.corners.size();
  const Index most = std::clamp<Index>((1 << 19) / size, 1, 32);  // slices, in up to 2 MB
  const Index depth = round_up(parts(total, most), 2 * DEPTH), slices = parts(total, depth);
  const std::unique_ptr<float[]> later(new float[l.groups * (slices - 1) * size]);
  auto slice = [&](Index g, Index s) {
    return s ? &later[(g * (slices - 1) + s - 1) * size] : l.W(g).data;
  };
  auto product = [&](Index n) {
    const Index g = n / slices, s = n % slices;
    const Matrix x = l.X(g).with_rows(s * depth, depth), dy = l.Y(g).with_rows(s * depth, depth);
    const Matrix dw = {slice(g, s), l.weights, l.features};
    return Product{x.transposed(), dy, dw}.flipped_if(dw.columns.size < LANES && l.dense);
  };
  multiply_all(pool, l.groups * slices, product, as_it_is);
  for (Index g = 0; g < l.groups; g++)
    for (Index s = 1; s < slices; s++)
      std::transform(slice(g, s), slice(g, s) + size, slice(g, 0), slice(g, 0), std::plus());
  return ffi::Error::Success();
}

// dX = dY W', added up where patches overlap.
ffi::Error input_gradient(ffi::ThreadPool pool, Array dy, Array kernel, Result dx, Index stride) {
  const Layers l(*dx, kernel, dy, stride, false);
  const Index rows = l.corners.size(), depth = l.features.size(), columns = l.patch.size();
  const Index image = dx->element_count() / (l.groups * l.images), pixels = rows / l.images;
  if (l.dense) {
    auto product = [&](Index g) {  // packing transposes b, so let that be the small one
      return Product{l.Y(g), l.W(g).transposed(), l.X(g)}.flipped_if(4 * rows <= columns);
    };
    multiply_all(pool, l.groups, product, as_it_is);
    return ffi::Error::Success();
  }
  std::vector<float> transposed(l.groups * depth * columns);
  const auto by_feature = offsets({{depth, columns}}), by_weight = offsets({{columns, 1}});
  for (Index g = 0; g < l.groups; g++)
    for (Index f = 0; f < depth; f++)
      for (Index j = 0; j < columns; j++)
        transposed[(g * depth + f) * columns + j] = l.W(g).data[j * depth + f];
  const Index together = 4, tasks = parts(l.images, together);  // a task owns whole images
  in_parallel(pool, l.groups * tasks, l.groups * rows * depth * columns, [&](Index i) {
    const Index g = i / tasks, first = i % tasks * together;
    std::fill_n(l.X(g).data + first * image, min(together, l.images - first) * image, 0.f);
    multiply(l.Y(g).with_rows(first * pixels, together * pixels),
             {&transposed[g * depth * columns], by_feature, by_weight},
             l.X(g).with_rows(first * pixels, together * pixels), true);
  });
  return ffi::Error::Success();
}

// The parameters that all three begin with.
auto call() {
  auto arrays = ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Array>().Arg<Array>().Ret<Array>();
  return std::move(arrays).Attr<Index>("stride");
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxrl_forward, forward,
    call().Attr<bool>("planar").Attr<Index>("activation").Arg<ffi::BufferR2<ffi::F32>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxrl_kernel_gradient, kernel_gradient, call().Attr<bool>("planar"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxrl_input_gradient, input_gradient, call());
