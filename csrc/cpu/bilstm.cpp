#include "bilstm.h"

#include <optional>

#include "lstm_cell.h"
#include "multiply.h"
#include "row_groups.h"
#include "team.h"

namespace fastdims {
namespace {

constexpr Index kGroupRows = 4 * kTileRows;
// The products that are not recurrent take this many tokens at a time, which stay in cache.
constexpr Index kStretchTokens = 16 * kTileRows;

// One direction of a group of rows. A step's tokens are those of its running rows, in order.
struct Sweep {
  const Bilstm& layer;
  const RowGroup& group;
  int direction;

  // Among the batch's B * S tokens.
  Index token(Index member, Index step) const {
    return group.rows[member] * layer.steps + (direction == 0 ? step : group.lengths[member] - 1 - step);
  }
  // A token's part of an array [B, S, 2, width].
  template <class Number>
  Number* at(Number* array, Index width, Index member, Index step) const {
    return array + (2 * token(member, step) + direction) * width;
  }
  // A row's part of an array [B, 2, H].
  template <class Number>
  Number* last(Number* array, Index member) const {
    return array + (2 * group.rows[member] + direction) * layer.width;
  }
};

double cost(const Bilstm& layer) {
  return 8.0 * layer.batch * layer.steps * layer.width * (layer.input_width + layer.width);
}

std::vector<RowGroup> groups_for(const Bilstm& layer, const Team& team) {
  return group_rows(layer.lengths, layer.batch, layer.steps, kGroupRows, divide_up(team.size(), 2));
}

Index length_of(const Bilstm& layer, Index row) {
  return std::clamp<Index>(layer.lengths[row], 0, layer.steps);
}

struct ForwardWeights {
  PackedMatrix input, recurrent;
  Scratch bias;

  ForwardWeights(const Bilstm& layer, const LstmWeights<const float>& weights)
      : input(transposed({weights.input, layer.input_width}), layer.input_width, 4 * layer.width),
        recurrent(transposed({weights.recurrent, layer.width}), layer.width, 4 * layer.width),
        bias(1, 4 * layer.width) {
    copy(bias[0], weights.input_bias, 4 * layer.width);
    add_scaled(bias[0], weights.recurrent_bias, 1, 4 * layer.width);
  }
};

void run_forward(const Sweep& sweep, const ForwardWeights& weights, BilstmTrace<float> trace,
                 BilstmLastStates last) {
  const Bilstm& layer = sweep.layer;
  const RowGroup& group = sweep.group;
  const Index width = layer.width;
  Scratch inputs(kStretchTokens, layer.input_width), sums(kStretchTokens, 4 * width);
  Scratch hidden = zeros(group.size(), width), cell = zeros(group.size(), width);

  for (Index step = 0; step < group.longest();) {
    Index end = step, tokens = 0;
    for (; end < group.longest() && tokens + group.running(end) <= kStretchTokens; ++end)
      for (Index member = 0, running = group.running(end); member < running; ++member)
        copy(inputs[tokens++], layer.x + sweep.token(member, end) * layer.input_width, layer.input_width);
    weights.input.multiply(tokens, strided(inputs), sums, {weights.bias[0], 0});

    for (Rows step_sums = sums; step < end; ++step) {
      const Index running = group.running(step);
      if (step > 0) weights.recurrent.multiply(running, strided(hidden), step_sums, step_sums);
      for (Index member = 0; member < running; ++member) {
        lstm_cell({.width = width,
                   .sums = step_sums[member],
                   .earlier_cell = cell[member],
                   .gates = step_sums[member],
                   .cell = cell[member],
                   .hidden = hidden[member]});
        copy(sweep.at(trace.output, width, member, step), hidden[member], width);
        if (!trace.gates) continue;
        copy_past_cache(sweep.at(trace.gates, 4 * width, member, step), step_sums[member], 4 * width);
        copy_past_cache(sweep.at(trace.cells, width, member, step), cell[member], width);
      }
      step_sums = step_sums.from(running);
    }
  }

  finish_streaming();
  for (Index member = 0; member < group.size(); ++member) {
    copy(sweep.last(last.hidden, member), hidden[member], width);
    copy(sweep.last(last.cell, member), cell[member], width);
    const Rows output =
        Rows{trace.output, 2 * width}.from(group.rows[member] * layer.steps, sweep.direction * width);
    for (Index step = group.lengths[member]; step < layer.steps; ++step) {
      clear(output[step], width);
      if (!trace.gates) continue;
      const Index part = 2 * (group.rows[member] * layer.steps + step) + sweep.direction;
      clear(trace.gates + part * 4 * width, 4 * width);
      clear(trace.cells + part * width, width);
    }
  }
}

struct BackwardWeights {
  PackedMatrix input, recurrent;

  BackwardWeights(const Bilstm& layer, const LstmWeights<const float>& weights)
      : input(strided({weights.input, layer.input_width}), 4 * layer.width, layer.input_width),
        recurrent(strided({weights.recurrent, layer.width}), 4 * layer.width, layer.width) {}
};

// One task's share of a direction's weight gradients.
struct WeightSums {
  Scratch matrices;  // [4H, I + H]
  Scratch bias;      // [1, 4H]
};

// `d_x` [B * S, I] gets this direction's term, and is left unwritten on padding.
void run_backward(const Sweep& sweep, const BackwardWeights& weights, BilstmTrace<const float> trace,
                  const BilstmGradients& gradients, Rows d_x, WeightSums& d_weights) {
  const Bilstm& layer = sweep.layer;
  const RowGroup& group = sweep.group;
  const Index width = layer.width, input_width = layer.input_width;
  Scratch d_sums(kStretchTokens, 4 * width), d_inputs(kStretchTokens, input_width);
  Scratch inputs(kStretchTokens, input_width + width);  // x, and the earlier hidden state
  Scratch d_hidden = zeros(group.size(), width), d_cell = zeros(group.size(), width), start = zeros(1, width);
  for (Index member = 0; member < group.size(); ++member) {
    if (gradients.d_hidden) copy(d_hidden[member], sweep.last(gradients.d_hidden, member), width);
    if (gradients.d_cell) copy(d_cell[member], sweep.last(gradients.d_cell, member), width);
  }

  std::vector<Index> tokens;
  for (Index step = group.longest() - 1; step >= 0;) {
    for (tokens.clear(); step >= 0 && std::ssize(tokens) + group.running(step) <= kStretchTokens; --step) {
      const Index running = group.running(step), first = tokens.size();
      for (Index member = 0; member < running; ++member) {
        auto earlier = [&](const float* states) {
          return step ? sweep.at(states, width, member, step - 1) : start[0];
        };
        if (step > 1) {  // the rows' tokens lie too far apart for the core to foresee them
          prefetch(sweep.at(trace.gates, 4 * width, member, step - 1), 4 * width);
          prefetch(sweep.at(trace.cells, width, member, step - 2), width);
          prefetch(sweep.at(trace.output, width, member, step - 2), width);
          prefetch(layer.x + sweep.token(member, step - 1) * input_width, input_width);
          if (gradients.d_output) prefetch(sweep.at(gradients.d_output, width, member, step - 1), width);
        }
        if (gradients.d_output)
          add_scaled(d_hidden[member], sweep.at(gradients.d_output, width, member, step), 1, width);
        lstm_cell_backward({.width = width,
                            .gates = sweep.at(trace.gates, 4 * width, member, step),
                            .earlier_cell = earlier(trace.cells),
                            .cell = sweep.at(trace.cells, width, member, step),
                            .d_hidden = d_hidden[member],
                            .d_cell = d_cell[member],
                            .d_sums = d_sums[first + member]});
        add_scaled(d_weights.bias[0], d_sums[first + member], 1, 4 * width);
        tokens.push_back(sweep.token(member, step));
        copy(inputs[first + member], layer.x + tokens.back() * input_width, input_width);
        copy(inputs[first + member] + input_width, earlier(trace.output), width);
      }
      if (step > 0) weights.recurrent.multiply(running, strided(d_sums.from(first)), d_hidden);
    }

    weights.input.multiply(tokens.size(), strided(d_sums), d_inputs);
    for (Index index = 0; index < std::ssize(tokens); ++index)
      copy(d_x[tokens[index]], d_inputs[index], input_width);
    multiply({.rows = 4 * width,
              .columns = input_width + width,
              .depth = std::ssize(tokens),
              .left = transposed(d_sums),
              .right = inputs,
              .out = d_weights.matrices,
              .addend = d_weights.matrices});
  }
}

// `sums` holds the two directions in turn.
void add_up(const Bilstm& layer, std::vector<WeightSums>& sums, int direction, const LstmWeights<float>& to) {
  const Index width = layer.width, input_width = layer.input_width;
  WeightSums& total = sums[direction];
  for (Index gate = 0; gate < 4 * width; ++gate) {
    for (Index task = direction + 2; task < std::ssize(sums); task += 2) {
      add_scaled(total.matrices[gate], sums[task].matrices[gate], 1, input_width + width);
      total.bias[0][gate] += sums[task].bias[0][gate];
    }
    copy(to.input + gate * input_width, total.matrices[gate], input_width);
    copy(to.recurrent + gate * width, total.matrices[gate] + input_width, width);
    to.input_bias[gate] = to.recurrent_bias[gate] = total.bias[0][gate];
  }
}

}  // namespace

void bilstm_forward(const Bilstm& layer, BilstmTrace<float> trace, BilstmLastStates last, int threads) {
  Team::gather(threads, cost(layer), [&](Team& team) {
    std::optional<ForwardWeights> weights[2];
    team.run(2, [&](Index direction) { weights[direction].emplace(layer, layer.weights[direction]); });
    const std::vector<RowGroup> groups = groups_for(layer, team);
    team.run(2 * groups.size(), [&](Index task) {
      const int direction = task % 2;
      run_forward({layer, groups[task / 2], direction}, *weights[direction], trace, last);
    });
  });
}

void bilstm_backward(const Bilstm& layer, BilstmTrace<const float> trace, const BilstmGradients& gradients,
                     int threads) {
  Team::gather(threads, 2 * cost(layer), [&](Team& team) {
    std::optional<BackwardWeights> weights[2];
    team.run(2, [&](Index direction) { weights[direction].emplace(layer, layer.weights[direction]); });

    const std::vector<RowGroup> groups = groups_for(layer, team);
    const Index shares = std::clamp<Index>(groups.size(), 1, team.size());  // of each direction
    const Rows d_x{gradients.d_x, layer.input_width};
    const Scratch reverse_d_x(layer.batch * layer.steps, layer.input_width);
    std::vector<WeightSums> sums(2 * shares);
    team.run(2 * shares, [&](Index task) {
      const int direction = task % 2;
      sums[task] = {zeros(4 * layer.width, layer.input_width + layer.width), zeros(1, 4 * layer.width)};
      for (Index group = task / 2; group < std::ssize(groups); group += shares)
        run_backward({layer, groups[group], direction}, *weights[direction], trace, gradients,
                     direction == 0 ? d_x : reverse_d_x, sums[task]);
    });

    team.run(2, [&](Index direction) { add_up(layer, sums, direction, gradients.d_weights[direction]); });
    team.run(layer.batch, [&](Index row) {
      const Index first = row * layer.steps, length = length_of(layer, row);
      for (Index token = first; token < first + length; ++token)
        add_scaled(d_x[token], reverse_d_x[token], 1, layer.input_width);
      clear(d_x[first + length], (layer.steps - length) * layer.input_width);
    });
  });
}

}  // namespace fastdims
