#include "optimizer.h"

#include <cmath>
#include <span>

#include "activations.h"
#include "matrix.h"
#include "team.h"

namespace fastdims {
namespace {

constexpr Index kPieceSize = 1 << 17;  // weights in one task
constexpr double kWeightCost = 64;     // the multiply-adds that take as long as one weight's memory

// `gradient` may be null for zeros.
void update_range(const Update& update, Index start, Index size, const float* gradient, float step_size,
                  float squares_scale) {
  float *weights = update.weights + start, *squares = update.squares + start;
  float* momentum = update.momentum ? update.momentum + start : nullptr;
  const float scale = update.gradient_scale, clip_value = update.clip_value, epsilon = update.epsilon;
  const float kept = 1 - update.learning_rate * update.weight_decay;
  const float momentum_rate = 1 - update.beta1, beta2 = update.beta2, squares_rate = 1 - update.beta2;
  for_each_vector(size, [&](auto lanes) {
    Vector direction = gradient ? clamp(scale * lanes.load(gradient), clip_value) : Vector{};
    Vector square = direction * direction;
    if (momentum) {
      square = beta2 * lanes.load(squares) + squares_rate * square;
      direction = lanes.load(momentum) + momentum_rate * (direction - lanes.load(momentum));
      lanes.store(momentum, direction);
    } else {
      square += lanes.load(squares);
    }
    lanes.store(squares, square);
    lanes.store(weights, kept * lanes.load(weights) -
                             step_size * direction / (square_root(square) * squares_scale + epsilon));
  });
}

class Updater {
 public:
  explicit Updater(const Update& update)
      : update_(update),
        step_size_(update.learning_rate / (update.momentum ? 1 - std::pow(update.beta1, update.step) : 1)),
        squares_scale_(update.momentum ? 1 / std::sqrt(1 - std::pow(update.beta2, update.step)) : 1) {}

  // Of the weights from `begin` to `end`, which are whole rows if the gradient is sparse.
  void update_piece(const Gradient& gradient, Index begin, Index end) const {
    if (!gradient.is_sparse)
      return apply(gradient.start + begin, end - begin, gradient.values ? gradient.values + begin : nullptr);

    const Index width = gradient.row_width;
    std::vector<std::pair<Index, Index>> entries;  // each with its row's offset first
    for (Index entry = 0; entry < gradient.entries; ++entry)
      if (Index offset = gradient.rows[entry] * width; begin <= offset && offset < end)
        entries.emplace_back(offset, entry);
    std::ranges::sort(entries);

    const Scratch sum(1, width);
    Index done = begin;
    for (auto next = entries.begin(); next != entries.end();) {
      const Index offset = next->first;
      clear(sum[0], width);
      for (; next != entries.end() && next->first == offset; ++next)
        add_scaled(sum[0], gradient.values + next->second * width, 1, width);
      apply(gradient.start + done, offset - done, nullptr);
      apply(gradient.start + offset, width, sum[0]);
      done = offset + width;
    }
    apply(gradient.start + done, end - done, nullptr);
  }

 private:
  void apply(Index start, Index size, const float* gradient) const {
    // With no gradient, plain Adagrad leaves a weight as it is.
    if (gradient || update_.momentum || update_.weight_decay != 0)
      update_range(update_, start, size, gradient, step_size_, squares_scale_);
  }

  const Update& update_;
  const float step_size_, squares_scale_;  // with Adam's corrections for its start at zero
};

}  // namespace

void optimizer_step(const Update& update, int threads) {
  struct Piece {
    const Gradient& gradient;
    Index begin, end;
  };
  std::vector<Piece> pieces;
  Index weights = 0;
  for (const Gradient& gradient : update.gradients) {
    weights += gradient.size;
    // Each piece of a sparse gradient looks through all its entries, so there are few.
    const Index least = gradient.is_sparse ? std::max(kPieceSize, gradient.size / (8 * threads)) : kPieceSize;
    const Index size = gradient.is_sparse ? round_up(least, std::max<Index>(gradient.row_width, 1)) : least;
    for (Index begin = 0; begin < gradient.size; begin += size)
      pieces.push_back({gradient, begin, std::min(begin + size, gradient.size)});
  }
  const Updater updater(update);
  Team::gather(threads, kWeightCost * weights, [&](Team& team) {
    team.run(pieces.size(), [&](Index index) {
      updater.update_piece(pieces[index].gradient, pieces[index].begin, pieces[index].end);
    });
  });
}

}  // namespace fastdims
