// Convolutions and dense layers for CPUs: the forward pass and both gradients, as XLA FFI calls.
//
// All three are one matrix product. A matrix is a pointer and two tables of offsets, so an image's
// patches are read where they lie, and a transposition swaps the tables. Each sum is taken in an
// order that only the shapes decide, so the number of threads never changes a result.
//
// With PAIRS, both factors are rounded to bfloat16 as they are read, and two values along the
// summed axis share each 32-bit word. The sums, and all arrays that XLA sees, are float32.

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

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
constexpr int NARROW_ROWS = 2 * ROWS;      // of a tile that is at most half as wide
constexpr Index DEPTH = 256, WIDTH = 128;  // of a block of the right factor, which stays in cache
constexpr Index HEIGHT = 480;              // the most rows in a task, which stay in cache too
constexpr Index STRIP = 48;                // rows of the left factor that are paired at a time
constexpr Index AHEAD = 8;                 // rows to prefetch: the CPU misses such short runs
constexpr Index SHARE = 1 << 18;           // fewer multiplications are not worth a task

// With a looser alignment, GCC keeps a tile's sums in memory on AVX2. So use `load` and `store`.
typedef float Vector __attribute__((vector_size(4 * LANES), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

Vector load(const void* place) {
  Vector x;
  std::memcpy(&x, place, sizeof x);
  return x;
}
void store(void* place, Vector x) { std::memcpy(place, &x, sizeof x); }

constexpr auto EACH_LANE = std::make_index_sequence<LANES>();
template <int FROM, size_t... I>
Vector zipped(Vector a, Vector b, std::index_sequence<I...>) {
  return Vector{(I % 2 ? b : a)[FROM + I / 2]...};
}

// Transposes a square of vectors, by shuffling its two halves together until each bit has moved.
inline void transpose(std::array<Vector, LANES>& x) {
#pragma GCC unroll 4
  for (int moved = 1; moved < LANES; moved *= 2) {
    const auto old = x;
#pragma GCC unroll 8
    for (int i = 0; i < LANES / 2; i++) {
      x[2 * i] = zipped<0>(old[i], old[i + LANES / 2], EACH_LANE);
      x[2 * i + 1] = zipped<LANES / 2>(old[i], old[i + LANES / 2], EACH_LANE);
    }
  }
}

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
  bool begins_adjacent() const { return size < 2 || at[1] - at[0] == 1; }
  // Whether the places follow one another. A table that does not rise never begins so.
  bool adjacent() const { return begins_adjacent() && at[size - 1] - at[0] == size - 1; }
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

// ---- Pairs of bfloat16

#ifdef __AVX512BF16__
Vector paired(Vector low, Vector high) {
  static const __m512i order =
      _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8,  //
                       23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
  return (Vector)_mm512_permutexvar_epi16(order, (__m512i)_mm512_cvtne2ps_pbh(high, low));
}
Vector add_pairs(Vector sum, float a, Vector b) {
  return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_ps(a), (__m512bh)b);
}
#else  // the same products, at about the speed of float32's
Bits rounded(Vector x) {  // to the nearest bfloat16 in the upper half, and in a tie to the even one
  return x == x ? (Bits)x + 0x7fff + ((Bits)x >> 16 & 1) : Bits{} + 0x7fc00000;
}
Vector paired(Vector low, Vector high) {
  return (Vector)(rounded(low) >> 16 | rounded(high) & 0xffff0000);
}
Vector add_pairs(Vector sum, float a, Vector b) {
  uint32_t word;
  std::memcpy(&word, &a, sizeof word);
  const Bits x = Bits{} + word, y = (Bits)b;
  sum += (Vector)(x & 0xffff0000) * (Vector)(y & 0xffff0000);
  return sum + (Vector)(x << 16) * (Vector)(y << 16);
}
#endif

// How many of the first columns come in runs of LANES neighbours.
Index in_whole_vectors(Span columns) {
  Index j = 0;
  while (j + LANES <= columns.size && columns.cut(j, LANES).adjacent()) j += LANES;
  return j;
}

// The LANES elements of a row from column j on, with zeros after the last.
inline Vector gather(const float* row, Span columns, Index j) {
  const Span own = columns.cut(j, LANES);
#ifdef __AVX512BF16__
  if (own.size > 0 && own.adjacent())
    return _mm512_maskz_loadu_ps((1 << own.size) - 1, row + own.at[0]);
#endif
  float each[LANES] = {};
  for (Index i = 0; i < own.size; i++) each[i] = row[own.at[i]];
  return load(each);
}

// Two matrices whose elements pair up. `high` may lack the last row or column of `low`.
struct Halves {
  Matrix low, high;
  Halves transposed() const { return {low.transposed(), high.transposed()}; }
  Halves with_rows(Index from, Index n) const {
    return {low.with_rows(from, n), high.with_rows(from, n)};
  }
  Halves with_columns(Index from, Index n) const {
    return transposed().with_rows(from, n).transposed();
  }
};

// The first half of b's rows, and the rest. Without `pairs`, all are `low`.
Halves halves_of(const Matrix& b, bool pairs) {
  const Index half = parts(b.rows.size, 1 + pairs);
  return {b.with_rows(0, half), b.with_rows(half, half)};
}

// Writes the pair at (i, j) to out[i * down + j / PANEL * across + j % PANEL].
void pair_up(const Halves& x, float* out, Index down, Index across = PANEL) {
  const Span low = x.low.columns, high = x.high.columns;
  const size_t plain = min(in_whole_vectors(low), in_whole_vectors(high));
  for (Index i = 0; i < x.low.rows.size; i++, out += down) {
    const bool is_alone = i == x.high.rows.size;
    const float *one = x.low.row(i), *other = is_alone ? nullptr : x.high.row(i);
    const Index later = i + AHEAD < x.high.rows.size ? x.low.row(i + AHEAD) - one : 0;
    size_t j = 0;
    for (; j < plain && !is_alone; j += LANES) {
      const float *first = one + low.at[j], *second = other + high.at[j];
      __builtin_prefetch(first + later), __builtin_prefetch(second + later);
      store(out + j / PANEL * across + j % PANEL, paired(load(first), load(second)));
    }
    for (; j < low.size; j += LANES)
      store(out + j / PANEL * across + j % PANEL,
            paired(gather(one, low, j), gather(other, is_alone ? high.cut(0, 0) : high, j)));
  }
}

// The pairs as a matrix in `words`, for up to WIDTH rows and DEPTH columns.
Matrix paired_strip(const Halves& a, float* words) {
  static const auto ones = offsets({{DEPTH, 1}}), by_row = offsets({{WIDTH, DEPTH + LANES}}),
                    by_column = offsets({{DEPTH, STRIP}});
  const Index rows = a.low.rows.size, columns = a.low.columns.size;
  if (a.low.columns.begins_adjacent() || rows > STRIP) {
    pair_up(a, words, by_row[1]);
    return {words, {by_row.data(), rows}, {ones.data(), columns}};
  }
  pair_up(a.transposed(), words, STRIP);
  return {words, {ones.data(), rows}, {by_column.data(), columns}};
}

// The same where patches overlap: it pairs the part of the images that they cover, and keeps their
// tables. It gives nothing if that part is the larger, or if the halves lie at uneven distances.
std::optional<Matrix> paired_images(const Halves& a) {
  const Span rows = a.low.rows, low = a.low.columns, high = a.high.columns;
  if (high.size < low.size) return {};
  const Index distance = high.at[0] - low.at[0];
  for (Index j = 0; j < low.size; j++)
    if (high.at[j] - low.at[j] != distance) return {};
  const auto [top, bottom] = std::minmax_element(rows.at, rows.at + rows.size);
  const auto [left, right] = std::minmax_element(low.at, low.at + low.size);
  const Index first = *top + *left, size = *bottom + *right + 1 - first;
  if (size < LANES || size >= rows.size * low.size) return {};
  thread_local std::vector<float> words;
  words.resize(std::max<size_t>(words.size(), size));
  const float* from = a.low.data + first;
  float* to = words.data();
  for (Index next = 0; next < size; next += LANES) {
    const Index i = min(next, size - LANES);
    store(to + i, paired(load(from + i), load(from + i + distance)));
  }
  return Matrix{to - first, rows, low};
}

// ---- The product

// c = a b, or c += a b, for M rows of a and a packed panel of b that is N vectors wide.
template <bool PAIRS, int M = ROWS, int N = VECTORS>
void tile(const Matrix& a, const Vector* panel, const Matrix& c, bool add) {
  if constexpr (M > 1)
    if (c.rows.size < M) return tile<PAIRS, M - 1, N>(a, panel, c, add);
  if constexpr (N > 1)
    if (c.columns.size <= N / 2 * LANES) return tile<PAIRS, M, N / 2>(a, panel, c, add);
  const float* rows[M];
  for (int m = 0; m < M; m++) rows[m] = a.row(m);
  Vector sums[M][N] = {};
#pragma GCC unroll 4
  for (Index k = 0; k < a.columns.size; k++, panel += VECTORS)
#pragma GCC unroll 12
    for (int m = 0; m < M; m++)
#pragma GCC unroll 4
      for (int n = 0; n < N; n++) {
        const float x = rows[m][a.columns.at[k]];
        const Vector y = load(panel + n);
        sums[m][n] = PAIRS ? add_pairs(sums[m][n], x, y) : sums[m][n] + x * y;
      }

#pragma GCC unroll 4
  for (int n = 0; n < N; n++) {
    const Span columns = c.columns.cut(n * LANES, LANES);
    const bool whole = columns.size == LANES && columns.adjacent();
    float spilled[M][LANES];
#pragma GCC unroll 12
    for (int m = 0; m < M; m++) {
      float* place = whole ? c.row(m) + columns.at[0] : spilled[m];
      store(place, add && whole ? load(place) + sums[m][n] : sums[m][n]);
    }
    for (int m = 0; m < M && !whole; m++)
      for (Index j = 0; j < columns.size; j++) {
        float& place = c.row(m)[columns.at[j]];
        place = add ? place + spilled[m][j] : spilled[m][j];
      }
  }
}

// Copies b into panels of [depth, PANEL], with zeros after its last column.
void pack(const Matrix& b, Vector* panels) {
  const Index depth = b.rows.size, whole = b.columns.adjacent() ? b.columns.size / PANEL : 0;
  for (Index k = 0; k < depth && whole; k++) {
    const float* row = b.row(k) + b.columns.at[0];
    const Index later = b.row(min(k + AHEAD, depth - 1)) - b.row(k);
    for (Index p = 0; p < whole; p++)
      for (int n = 0; n < VECTORS; n++, row += LANES) {
        __builtin_prefetch(row + later);
        store(panels + (p * depth + k) * VECTORS + n, load(row));
      }
  }
  for (Index p = whole; p * PANEL < b.columns.size; p++) {
    const Span columns = b.columns.cut(p * PANEL, PANEL);
    float* panel = reinterpret_cast<float*>(panels + p * depth * VECTORS);
    if (columns.size < PANEL) std::fill_n(panel, depth * PANEL, 0.f);
    const Index deep = b.rows.adjacent() ? depth / LANES * LANES : 0;
    const Index wide = deep ? columns.size / LANES * LANES : 0;
    for (Index j = 0; j < wide; j += LANES)
      for (Index k = 0; k < deep; k += LANES) {
        std::array<Vector, LANES> square;
        for (int i = 0; i < LANES; i++) square[i] = load(b.row(k) + columns.at[j + i]);
        transpose(square);
        for (int i = 0; i < LANES; i++) store(panel + (k + i) * PANEL + j, square[i]);
      }
    for (Index j = 0; j < columns.size; j++)
      for (Index k = j < wide ? deep : 0; k < depth; k++)
        panel[k * PANEL + j] = b.row(k)[columns.at[j]];
  }
}

// The same for up to DEPTH rows of words, and if it must be transposed, up to WIDTH columns.
void pack(const Halves& b, bool pairs, Vector* panels) {
  if (!pairs) return pack(b.low, panels);
  if (b.low.columns.begins_adjacent())
    return pair_up(b, reinterpret_cast<float*>(panels), PANEL, b.low.rows.size * PANEL);
  alignas(64) float words[WIDTH * (DEPTH + LANES)];
  pack(paired_strip(b.transposed(), words).transposed(), panels);
}

// The blocks of a right factor that is packed whole: one for each DEPTH words of its rows.
struct Packed {
  Vector* blocks = nullptr;
  Index columns;  // a multiple of 64, and so of PANEL
  Vector* at(Index k, Index j, Index depth) const {
    return blocks + (k * columns + j * depth) / LANES;
  }
};

// c = a b on this thread. With `add`, c += a b, and the rows of c may overlap.
template <bool PAIRS>
void multiply(const Matrix& a, const Matrix& b, const Matrix& c, bool add, Packed packed) {
  alignas(64) Vector own[DEPTH * WIDTH / LANES];
  alignas(64) float words[PAIRS ? STRIP * (DEPTH + LANES) : 1];
  const Halves lefts = halves_of(a.transposed(), PAIRS).transposed(), rights = halves_of(b, PAIRS);
  for (Index k = 0; k < rights.low.rows.size; k += DEPTH) {
    const Halves left = lefts.with_columns(k, DEPTH), right = rights.with_rows(k, DEPTH);
    const std::optional<Matrix> whole = PAIRS ? paired_images(left) : left.low;
    const Index depth = right.low.rows.size;
    for (Index j = 0; j < c.columns.size; j += WIDTH) {
      const Matrix block = c.with_columns(j, WIDTH);
      const Vector* panels = packed.blocks ? packed.at(k, b.columns.at[j], depth) : own;
      if (!packed.blocks) pack(right.with_columns(j, WIDTH), PAIRS, own);
      for (Index first = 0; first < c.rows.size; first += STRIP) {
        const Matrix strip = whole ? whole->with_rows(first, STRIP)
                                   : paired_strip(left.with_rows(first, STRIP), words);
        const Index height = block.columns.size > PANEL / 2 ? ROWS : NARROW_ROWS;
        for (Index i = 0; i < strip.rows.size; i += height)
          for (Index n = 0; n < block.columns.size; n += PANEL) {
            const Matrix rows = strip.with_rows(i, height);
            const Matrix sums = block.with_rows(first + i, height).with_columns(n, PANEL);
            const Vector* panel = panels + n / LANES * depth;
            if (height == ROWS) tile<PAIRS>(rows, panel, sums, add || k > 0);
            else tile<PAIRS, NARROW_ROWS, VECTORS / 2>(rows, panel, sums, add || k > 0);
          }
      }
    }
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
  Packed packed;  // b, if that was done beforehand
  // The same sums in the same order, with the vectors along the other side of c.
  Product flipped_if(bool flip) const {
    return flip ? Product{b.transposed(), a.transposed(), c.transposed()} : *this;
  }
};

// Computes product(0) to product(count - 1) in blocks, and calls finish(n, block) on each.
template <class Products, class Finish>
void multiply_all(ffi::ThreadPool pool, bool pairs, Index count, Products product, Finish finish,
                  Index tallest = HEIGHT) {
  const Product first = product(0);
  const Index rows = first.c.rows.size, columns = first.c.columns.size;
  const Index multiplications = count * rows * first.a.columns.size * columns;
  const Index most = pool.num_threads() > 1 ? 4 * pool.num_threads() : 1;
  const Index blocks = std::clamp<Index>(multiplications / SHARE, 1, most);
  // Columns are split first, since each block of rows packs b again.
  const Index width = min(round_up(parts(columns * count, blocks), 64), WIDTH);
  const Index across = parts(columns, width);
  const Index height = min(round_up(parts(rows, parts(blocks, count * across)), ROWS), tallest);
  const Index down = parts(rows, height);
  in_parallel(pool, count * down * across, multiplications, [&](Index task) {
    const Index n = task / (down * across), i = task / across % down * height;
    const Index j = task % across * width;
    const auto [a, b, c, packed] = product(n);
    const Matrix block = c.with_rows(i, height).with_columns(j, width);
    (pairs ? multiply<true> : multiply<false>)(a.with_rows(i, height), b.with_columns(j, width),
                                               block, false, packed);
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

float* of_group(Array array, Index g) {
  return array.typed_data() + g * (array.element_count() / array.dimensions()[0]);
}
Packed packed_of(Array array, Index g) {
  return {reinterpret_cast<Vector*>(of_group(array, g)), array.dimensions()[4]};
}

// The places within a patch or a kernel, in the order of the sum over them. With `by_halves`, half
// of the channels come first, so that `paired_images` finds each one's partner at one distance.
std::vector<Index> window(Axis down, Axis right, Axis channel, bool by_halves) {
  const Index count = by_halves && channel.size % 2 == 0 ? 2 : 1, each = channel.size / count;
  return offsets({{count, each * channel.stride}, down, right, {each, channel.stride}});
}

std::vector<Index> rows_of(Array kernel, bool by_halves) {
  const auto sizes = kernel.dimensions();
  const Index size = sizes[1], right = sizes[3] * sizes[4];
  return window({size, size * right}, {size, right}, {sizes[3], sizes[4]}, by_halves);
}

// G independent layers: y [G, B, H', W', F] from x [G, B, H, W, C] and a kernel [G, K, K, C, F].
// A planar x is [G, B, C, H, W]. A dense layer has H = W = K = 1.
struct Layers {
  Array x, kernel, y;
  Index groups, images;
  bool dense;
  std::vector<Index> corners, patch;  // where each patch of x starts, and the places within one
  std::vector<Index> outputs, weights, features;

  Layers(Array x, Array kernel, Array y, Index stride, bool planar, bool by_halves = false)
      : x(x), kernel(kernel), y(y) {
    const auto in = x.dimensions(), out = y.dimensions();
    const Index height = in[2 + planar], width = in[3 + planar];
    const Index size = kernel.dimensions()[1], channels = kernel.dimensions()[3];
    const Index right = planar ? 1 : channels, down = width * right;
    groups = in[0], images = in[1], dense = height * width == 1;
    corners = offsets(
        {{images, height * width * channels}, {out[2], stride * down}, {out[3], stride * right}});
    patch = window({size, down}, {size, right}, {channels, planar ? height * width : 1}, by_halves);
    outputs = offsets({{Index(corners.size()), out[4]}});
    weights = rows_of(kernel, by_halves);
    features = offsets({{out[4], 1}});
  }
  // Y = X W
  Matrix X(Index g) const { return {of_group(x, g), corners, patch}; }
  Matrix W(Index g) const { return {of_group(kernel, g), weights, features}; }
  Matrix Y(Index g) const { return {of_group(y, g), outputs, features}; }
};

// Packs kernels [G, K, K, C, F] into [G, 1, 1, words, columns], for many calls of `forward`.
ffi::Error pack_kernel(ffi::ThreadPool pool, Array kernel, Result result, bool pairs) {
  const auto size = kernel.dimensions();
  const Index rows = size[1] * size[2] * size[3], blocks = parts(rows, DEPTH << pairs);
  const auto weights = rows_of(kernel, pairs), features = offsets({{size[4], 1}});
  in_parallel(pool, size[0] * blocks, 8 * kernel.element_count(), [&](Index task) {
    const Index g = task / blocks, k = task % blocks * DEPTH;
    const Halves b = halves_of({of_group(kernel, g), weights, features}, pairs);
    pack(b.with_rows(k, DEPTH), pairs, packed_of(*result, g).at(k, 0, 0));
  });
  return ffi::Error::Success();
}

// After the bias may come the kernel as `pack_kernel` gave it.
ffi::Error forward(ffi::ThreadPool pool, Array x, Array kernel, Result y, Index stride, bool pairs,
                   bool planar, Index activation, ffi::BufferR2<ffi::F32> bias,
                   ffi::RemainingArgs rest) {
  const Layers l(x, kernel, *y, stride, planar, pairs);
  const Index features = l.features.size();
  constexpr std::array finish = {add_and_activate<NONE>, add_and_activate<RELU>,
                                 add_and_activate<ELU>, add_and_activate<TANH>};
  auto product = [&](Index g) {
    const Packed packed = rest.empty() ? Packed{} : packed_of(*rest.get<Array>(0), g);
    return Product{l.X(g), l.W(g), l.Y(g), packed};
  };
  auto activate = [&](Index g, const Matrix& y) {
    finish[activation](y, bias.typed_data() + g * features);
  };
  const Index pixels = l.corners.size() / l.images;  // whole images are the quickest to pair
  multiply_all(pool, pairs, l.groups, product, activate, HEIGHT - HEIGHT % min(pixels, HEIGHT));
  return ffi::Error::Success();
}

// dW = X' dY. A long sum into a small kernel is cut into slices, which are then added in order.
ffi::Error kernel_gradient(ffi::ThreadPool pool, Array x, Array dy, Result dw, Index stride,
                           bool pairs, bool planar) {
  const Layers l(x, *dw, dy, stride, planar);
  const Index size = l.patch.size() * l.features.size(), total = l.corners.size();
  const Index most = std::clamp<Index>((1 << 19) / size, 1, 32);  // slices, in up to 2 MB
  Index depth = round_up(parts(total, most), 2 * DEPTH);
  if (pairs) depth = round_up(depth, 2 * total / l.images);  // so that images pair with images
  const Index slices = parts(total, depth);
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
  multiply_all(pool, pairs, l.groups * slices, product, as_it_is);
  for (Index g = 0; g < l.groups; g++)
    for (Index s = 1; s < slices; s++)
      std::transform(slice(g, s), slice(g, s) + size, slice(g, 0), slice(g, 0), std::plus());
  return ffi::Error::Success();
}

// dX = dY W', added up where patches overlap.
ffi::Error input_gradient(ffi::ThreadPool pool, Array dy, Array kernel, Result dx, Index stride,
                          bool pairs) {
  const Layers l(*dx, kernel, dy, stride, false);
  const Index rows = l.corners.size(), depth = l.features.size(), columns = l.patch.size();
  const Index image = dx->element_count() / (l.groups * l.images), pixels = rows / l.images;
  if (l.dense) {
    auto product = [&](Index g) {  // packing transposes b, so let that be the small one
      const bool is_thin = rows <= 32 && 4 * rows <= columns;
      return Product{l.Y(g), l.W(g).transposed(), l.X(g)}.flipped_if(is_thin);
    };
    multiply_all(pool, pairs, l.groups, product, as_it_is);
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
    (pairs ? multiply<true> : multiply<false>)(
        l.Y(g).with_rows(first * pixels, together * pixels),
        {&transposed[g * depth * columns], by_feature, by_weight},
        l.X(g).with_rows(first * pixels, together * pixels), true, {});
  });
  return ffi::Error::Success();
}

// The parameters that all three begin with.
auto call() {
  auto arrays = ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Array>().Arg<Array>().Ret<Array>();
  return std::move(arrays).Attr<Index>("stride").Attr<bool>("pairs");
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxrl_forward, forward,
                              call()
                                  .Attr<bool>("planar")
                                  .Attr<Index>("activation")
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .RemainingArgs());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxrl_pack, pack_kernel,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Array>().Ret<Array>().Attr<bool>("pairs"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxrl_kernel_gradient, kernel_gradient, call().Attr<bool>("planar"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxrl_input_gradient, input_gradient, call());
