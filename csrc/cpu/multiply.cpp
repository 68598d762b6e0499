#include "multiply.h"

namespace fastdims {
namespace {

constexpr Index kRound = 4;  // steps along the depth from one prefetch to the next

// Walks through upcoming memory by at most a cache line a round. A burst of prefetches would stall the core.
struct Fetcher {
  std::uintptr_t address;
  Index step;

  Fetcher(Upcoming upcoming, Index rounds, const void* harmless)
      : address(reinterpret_cast<std::uintptr_t>(upcoming.length ? upcoming.data : harmless)),
        step(upcoming.length && rounds
                 ? std::min(kCacheLine, divide_up(upcoming.length * sizeof(float), rounds))
                 : 0) {}

  FASTDIMS_INLINE void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    address += step;
  }
};

// Where a tile lies in the product. Only its last vector may be partial.
struct Tile {
  Index row, column;
  int last_lanes;
  Fetcher first_fetcher, second_fetcher;
};

template <int height, int vectors, bool partial>
__attribute__((flatten)) void multiply_tile(const Product& product, Tile& tile) {
  auto is_partial = [](int vector) { return partial && vector == vectors - 1; };
  const int last_lanes = tile.last_lanes;
  auto load_vector = [&](const float* row, int vector) {
    return is_partial(vector) ? load_first(row + vector * kLanes, last_lanes) : load(row + vector * kLanes);
  };
  auto for_each_sum = [](auto body) {  // unrolled, so that the sums stay in registers
#pragma GCC unroll 8
    for (int row = 0; row < height; ++row)
#pragma GCC unroll 4
      for (int vector = 0; vector < vectors; ++vector) body(row, vector);
  };

  Vector sums[height][vectors];
  for_each_sum([&](int row, int vector) { sums[row][vector] = Vector{}; });
  const Strided left = product.left.from(tile.row);
  const ConstRows right = product.right.from(0, tile.column);
  const float* left_column = left.data;
  const float* right_row = right.data;
  auto step = [&] {
    for_each_sum([&](int row, int vector) {
      sums[row][vector] += left_column[row * left.row_stride] * load_vector(right_row, vector);
    });
    left_column += left.column_stride;
    right_row += right.stride;
  };
  Fetcher first_fetcher = tile.first_fetcher, second_fetcher = tile.second_fetcher;
  for (Index rounds = product.depth / kRound; rounds > 0; --rounds) {
    first_fetcher.advance();
    second_fetcher.advance();
#pragma GCC unroll 4
    for (Index index = 0; index < kRound; ++index) step();
  }
  for (Index rest = product.depth % kRound; rest > 0; --rest) step();
  tile.first_fetcher = first_fetcher;
  tile.second_fetcher = second_fetcher;

  // What is added comes last: the products then need not wait for it, and are not rounded to its size.
  if (product.row_bias)
    for_each_sum([&](int row, int vector) { sums[row][vector] += product.row_bias[tile.row + row]; });
  if (const ConstRows addend = product.addend.from(tile.row, tile.column))
    for_each_sum([&](int row, int vector) { sums[row][vector] += load_vector(addend[row], vector); });
  const Rows out = product.out.from(tile.row, tile.column);
  for_each_sum([&](int row, int vector) {
    float* to = out[row] + vector * kLanes;
    is_partial(vector) ? store_first(to, sums[row][vector], last_lanes) : store(to, sums[row][vector]);
  });
}

using TileFunction = void (*)(const Product&, Tile&);

template <bool partial, int... shape>
constexpr std::array<TileFunction, sizeof...(shape)> tile_functions(std::integer_sequence<int, shape...>) {
  return {multiply_tile<shape / kTileVectors + 1, shape % kTileVectors + 1, partial>...};
}

TileFunction tile_function(Index height, Index vectors, bool partial) {
  constexpr auto kShapes = std::make_integer_sequence<int, kTileRows * kTileVectors>();
  static constexpr auto kWhole = tile_functions<false>(kShapes), kPartial = tile_functions<true>(kShapes);
  return (partial ? kPartial : kWhole)[(height - 1) * kTileVectors + vectors - 1];
}

// The size of the next piece of `remaining`. The last two share evenly, since a thin tile is slow.
constexpr Index next_piece(Index remaining, Index largest) {
  if (remaining <= largest) return remaining;
  return remaining < 2 * largest ? divide_up(remaining, 2) : largest;
}

void transpose_block(Rows to, ConstRows from, int rows, int columns) {
  Vector block[kLanes];
  if (rows == kLanes && columns == kLanes) {
#pragma GCC unroll 16
    for (int column = 0; column < kLanes; ++column) block[column] = load(from[column]);
    transpose(block);
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) store(to[row], block[row]);
    return;
  }
  for (int column = 0; column < kLanes; ++column)
    block[column] = column < columns ? load_first(from[column], rows) : Vector{};
  transpose(block);
  for (int row = 0; row < rows; ++row) store_first(to[row], block[row], columns);
}

}  // namespace

void multiply(const Product& product) {
  if (product.rows == 0 || product.columns == 0) return;
  const Index tiles = divide_up(product.rows, kTileRows) * divide_up(product.columns, kPanelWidth);
  const Index rounds = tiles * (product.depth / kRound);
  Tile tile{.row = 0,
            .column = 0,
            .last_lanes = 0,
            .first_fetcher = {product.upcoming[0], rounds, &product},
            .second_fetcher = {product.upcoming[1], rounds, &product}};

  while (tile.column < product.columns) {
    const Index remaining = product.columns - tile.column,
                vectors = next_piece(divide_up(remaining, kLanes), kTileVectors);
    tile.last_lanes = std::min<Index>(kLanes, remaining - (vectors - 1) * kLanes);
    for (tile.row = 0; tile.row < product.rows;) {
      const Index height = next_piece(product.rows - tile.row, kTileRows);
      tile_function(height, vectors, tile.last_lanes < kLanes)(product, tile);
      tile.row += height;
    }
    tile.column += vectors * kLanes;
  }
}

void multiply_by_vector(float* out, ConstRows matrix, const float* vector, Index rows, Index length) {
  constexpr int kTogether = 4;  // one sum at a time would wait for each of its terms
  for (Index first = 0; first < rows; first += kTogether) {
    const int count = std::min<Index>(kTogether, rows - first);
    Vector sums[kTogether] = {};
    for_each_vector(length, [&](auto lanes) {
#pragma GCC unroll 4
      for (int row = 0; row < kTogether; ++row)
        sums[row] += lanes.load(matrix[first + std::min(row, count - 1)]) * lanes.load(vector);
    });
#pragma GCC unroll 4
    for (int row = 0; row < kTogether; ++row)
      if (row < count) out[first + row] = sum_lanes(sums[row]);
  }
}

void copy_matrix(Rows to, Strided from, Index rows, Index columns) {
  if (from.column_stride == 1) {
    for (Index row = 0; row < rows; ++row) copy(to[row], from.from(row).data, columns);
  } else if (from.row_stride == 1) {
    for (Index column = 0; column < columns; column += kLanes)
      for (Index row = 0; row < rows; row += kLanes)
        transpose_block(to.from(row, column), {from.from(row, column).data, from.column_stride},
                        std::min<Index>(kLanes, rows - row), std::min<Index>(kLanes, columns - column));
  } else {
    for (Index row = 0; row < rows; ++row)
      for (Index column = 0; column < columns; ++column) to[row][column] = *from.from(row, column).data;
  }
}

PackedMatrix::PackedMatrix(Index depth, Index columns)
    : depth_(depth),
      columns_(columns),
      panel_count_(divide_up(columns, kPanelWidth)),
      panel_width_(round_up(divide_up(columns, std::max<Index>(panel_count_, 1)), kLanes)),
      panels_(panel_count_ * depth, panel_width_, panel_width_) {}

PackedMatrix::PackedMatrix(Strided matrix, Index depth, Index columns) : PackedMatrix(depth, columns) {
  set_rows(0, depth, matrix);
}

void PackedMatrix::set_rows(Index first_row, Index count, Strided matrix) {
  for (Index column = 0; column < columns_; column += panel_width_)
    copy_matrix(panel(column).from(first_row), matrix.from(0, column), count,
                std::min(panel_width_, columns_ - column));
}

void PackedMatrix::multiply(Index rows, Strided left, Rows out, ConstRows addend, Upcomings upcoming,
                            const float* row_bias) const {
  for (Index column = 0; column < columns_; column += panel_width_) {
    auto share = [&](Upcoming whole) {
      const Index length = whole.length / panel_count_;
      return Upcoming{whole.data + column / panel_width_ * length, length};
    };
    fastdims::multiply({.rows = rows,
                        .columns = std::min(panel_width_, columns_ - column),
                        .depth = depth_,
                        .left = left,
                        .right = panel(column),
                        .out = out.from(0, column),
                        .addend = addend.from(0, column),
                        .row_bias = row_bias,
                        .upcoming = {share(upcoming[0]), share(upcoming[1])}});
  }
}

}  // namespace fastdims
