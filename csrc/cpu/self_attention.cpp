#include "self_attention.h"

#include <cmath>

#include "softmax.h"

namespace fastdims {
namespace {

constexpr float kNormEpsilon = 1e-5;  // torch's

// What a LayerNorm keeps.
template <class Number>
struct Normalized {
  RowsOf<Number> standard;    // before the weight and bias
  Number* inverse_deviation;  // [N]
  RowsOf<Number> output;
};

// What a layer keeps, for each of the N = B * G rows.
template <class Number>
struct Activations {
  RowsOf<Number> qkv, attended, hidden;
  RowsOf<Number> attention;  // [N, heads * G]
  Normalized<Number> first, second;
};

// Cuts `kept` up: each layer's activations, then the gate's opening.
template <class Number>
struct Kept {
  std::vector<Activations<Number>> layers;
  Number* opening;  // [N]
  Index size = 0;

  Kept(const SelfAttention& job, Number* memory) : layers(job.layers.size()) {
    auto take = [&](Index width) {
      const RowsOf<Number> matrix{memory ? memory + size : nullptr, width};
      size += job.rows() * width;
      return matrix;
    };
    for (Index index = 0; index < std::ssize(layers); ++index) {
      Activations<Number>& layer = layers[index];
      layer.qkv = take(3 * job.width);
      layer.attended = take(job.width);
      layer.hidden = take(job.layers[index].inner);
      layer.attention = take(job.heads * job.segments);
      for (Normalized<Number>* norm : {&layer.first, &layer.second})
        *norm = {.standard = take(job.width), .inverse_deviation = take(1).data, .output = take(job.width)};
    }
    opening = take(1).data;
  }
};

struct Layer {
  const SelfAttention& job;
  const LayerParameters<const float>& parameters;
  const Index rows = job.rows(), width = job.width, head_width = width / job.heads;
  const float score_scale = 1 / std::sqrt(float(head_width));
  const Linear qkv{rows, width, 3 * width, parameters.qkv}, output{rows, width, width, parameters.output},
      expand{rows, width, parameters.inner, parameters.expand},
      reduce{rows, parameters.inner, width, parameters.reduce};

  void forward(Team& team, ConstRows x, const Activations<float>& kept) const {
    qkv.forward(team, x.data, kept.qkv.data);
    team.for_each_row(rows, [&](Index row) { attend(row, kept); });
    output.forward(team, kept.attended.data, kept.first.standard.data);
    add_and_normalize(team, x, parameters.first_norm, kept.first);

    expand.forward(team, kept.first.output.data, kept.hidden.data);
    team.for_each_row(rows, [&](Index row) {
      float* hidden = kept.hidden[row];
      for_each_vector(parameters.inner,
                      [&](auto lanes) { lanes.store(hidden, maximum(Vector{}, lanes.load(hidden))); });
    });
    reduce.forward(team, kept.hidden.data, kept.second.standard.data);
    add_and_normalize(team, kept.first.output, parameters.second_norm, kept.second);
  }

  // `gradient` is that of the layer's output on entry, and that of `x` on return.
  void backward(Team& team, ConstRows x, const Activations<const float>& kept, Rows gradient,
                const LayerParameters<float>& d) const {
    const Scratch d_hidden = contiguous(rows, parameters.inner), d_attended = contiguous(rows, width),
                  d_qkv = contiguous(rows, 3 * width);
    normalize_backward(team, parameters.second_norm, kept.second, gradient, d.second_norm);
    reduce.parameter_gradients(team, kept.hidden.data, gradient.data, d.reduce);
    reduce.input_gradient(team, gradient.data, d_hidden.data);
    team.for_each_row(rows, [&](Index row) {
      for_each_vector(parameters.inner, [&](auto lanes) {
        lanes.store(d_hidden[row], lanes.load(kept.hidden[row]) <= 0 ? Vector{} : lanes.load(d_hidden[row]));
      });
    });
    expand.parameter_gradients(team, kept.first.output.data, d_hidden.data, d.expand);
    expand.input_gradient(team, d_hidden.data, gradient.data, gradient.data);

    normalize_backward(team, parameters.first_norm, kept.first, gradient, d.first_norm);
    output.parameter_gradients(team, kept.attended.data, gradient.data, d.output);
    output.input_gradient(team, gradient.data, d_attended.data);
    team.for_each_row(job.batch, [&](Index video) { attend_backward(video, kept, d_attended, d_qkv); });
    qkv.parameter_gradients(team, x.data, d_qkv.data, d.qkv);
    qkv.input_gradient(team, d_qkv.data, gradient.data, gradient.data);
  }

 private:
  // An empty video attends to its first segment, and the gate then zeroes it.
  Index visible(Index video) const { return std::max<Index>(job.length(video), 1); }

  void attend(Index row, const Activations<float>& kept) const {
    const Index video = row / job.segments, count = visible(video);
    clear(kept.attention[row], job.heads * job.segments);
    clear(kept.attended[row], width);
    for (Index head = 0; head < job.heads; ++head) {
      const Index offset = head * head_width;
      const ConstRows keys = kept.qkv.from(video * job.segments, width + offset),
                      values = keys.from(0, width);
      float* attention = kept.attention[row] + head * job.segments;
      for (Index segment = 0; segment < count; ++segment)
        attention[segment] = score_scale * dot(kept.qkv[row] + offset, keys[segment], head_width);
      softmax(attention, count);
      for (Index segment = 0; segment < count; ++segment)
        add_scaled(kept.attended[row] + offset, values[segment], attention[segment], head_width);
    }
  }

  void attend_backward(Index video, const Activations<const float>& kept, ConstRows d_attended,
                       Rows d_qkv) const {
    const Index first = video * job.segments, count = visible(video);
    std::vector<float> d_scores(count);
    clear(d_qkv[first], job.segments * 3 * width);
    for (Index row = first; row < first + job.segments; ++row)
      for (Index head = 0; head < job.heads; ++head) {
        const Index offset = head * head_width;
        const ConstRows keys = kept.qkv.from(first, width + offset), values = keys.from(0, width);
        const Rows d_keys = d_qkv.from(first, width + offset), d_values = d_keys.from(0, width);
        const float *attention = kept.attention[row] + head * job.segments,
                    *d_head = d_attended[row] + offset;
        for (Index segment = 0; segment < count; ++segment) {
          d_scores[segment] = score_scale * dot(d_head, values[segment], head_width);
          add_scaled(d_values[segment], d_head, attention[segment], head_width);
        }
        softmax_backward(d_scores.data(), attention, count);
        for (Index segment = 0; segment < count; ++segment) {
          add_scaled(d_qkv[row] + offset, keys[segment], d_scores[segment], head_width);
          add_scaled(d_keys[segment], kept.qkv[row] + offset, d_scores[segment], head_width);
        }
      }
  }

  // On entry `kept.standard` holds what is added to `residual`.
  void add_and_normalize(Team& team, ConstRows residual, WeightAndBias<const float> norm,
                         const Normalized<float>& kept) const {
    team.for_each_row(rows, [&](Index row) {
      float* standard = kept.standard[row];
      add_scaled(standard, residual[row], 1, width);
      const float mean = sum(standard, width) / width;
      for_each_vector(width, [&](auto lanes) { lanes.store(standard, lanes.load(standard) - mean); });
      const float scale = 1 / std::sqrt(dot(standard, standard, width) / width + kNormEpsilon);
      kept.inverse_deviation[row] = scale;
      for_each_vector(width, [&](auto lanes) {
        const Vector value = scale * lanes.load(standard);
        lanes.store(standard, value);
        lanes.store(kept.output[row], value * lanes.load(norm.weight) + lanes.load(norm.bias));
      });
    });
  }

  void normalize_backward(Team& team, WeightAndBias<const float> norm, const Normalized<const float>& kept,
                          Rows gradient, WeightAndBias<float> d) const {
    clear(d.weight, width);
    clear(d.bias, width);
    for (Index row = 0; row < rows; ++row)
      for_each_vector(width, [&](auto lanes) {
        lanes.add(d.weight, lanes.load(gradient[row]) * lanes.load(kept.standard[row]));
        lanes.add(d.bias, lanes.load(gradient[row]));
      });
    team.for_each_row(rows, [&](Index row) {
      float* d_row = gradient[row];
      const float *standard = kept.standard[row], scale = kept.inverse_deviation[row];
      for_each_vector(width,
                      [&](auto lanes) { lanes.store(d_row, lanes.load(d_row) * lanes.load(norm.weight)); });
      const float mean = sum(d_row, width) / width, projection = dot(d_row, standard, width) / width;
      for_each_vector(width, [&](auto lanes) {
        lanes.store(d_row, scale * (lanes.load(d_row) - mean - projection * lanes.load(standard)));
      });
    });
  }
};

double cost(const SelfAttention& job) {
  return 8.0 * (job.rows() + kLanes) * job.width * job.width * job.layers.size();
}

// Eq. 7, and 0 on padding.
float gate_opening(const SelfAttention& job, Index row) {
  const Index video = row / job.segments;
  if (row % job.segments >= job.length(video)) return 0;
  const float *x = job.x + row * job.width, *condition = job.condition + video * job.width;
  Vector sums{};
  for_each_vector(job.width, [&](auto lanes) {
    sums += lanes.load(x) * lanes.load(condition) * lanes.load(job.gate.weight);
  });
  return sigmoid(sum_lanes(sums) + *job.gate.bias);
}

// Adds the gate's term to the gradient of x, and fills those of the condition and the gate.
void gate_backward(const SelfAttention& job, const Kept<const float>& kept, const SelfAttentionGradients& d) {
  const Index width = job.width;
  clear(d.condition, job.batch * width);
  clear(d.gate.weight, width);
  *d.gate.bias = 0;
  for (Index row = 0; row < job.rows(); ++row) {
    const Index offset = row / job.segments * width;
    const float opening = kept.opening[row];
    const float d_logit =
        dot(d.d_output + row * width, kept.layers.back().second.output[row], width) * opening * (1 - opening);
    *d.gate.bias += d_logit;
    for_each_vector(width, [&](auto lanes) {
      const Vector x = lanes.load(job.x + row * width), condition = lanes.load(job.condition + offset),
                   weight = lanes.load(job.gate.weight);
      lanes.add(d.x + row * width, d_logit * condition * weight);
      lanes.add(d.condition + offset, d_logit * x * weight);
      lanes.add(d.gate.weight, d_logit * x * condition);
    });
  }
}

}  // namespace

Index SelfAttention::kept_size() const { return Kept<float>(*this, nullptr).size; }

void self_attention_forward(const SelfAttention& job, float* output, float* memory, int threads) {
  Team::gather(threads, cost(job), [&](Team& team) {
    const Kept<float> kept(job, memory);
    ConstRows x{job.x, job.width};
    for (Index index = 0; index < std::ssize(job.layers); ++index) {
      Layer{job, job.layers[index]}.forward(team, x, kept.layers[index]);
      x = kept.layers[index].second.output;
    }
    team.for_each_row(job.rows(), [&](Index row) {
      kept.opening[row] = gate_opening(job, row);
      copy_scaled(output + row * job.width, x[row], kept.opening[row], job.width);
    });
  });
}

void self_attention_backward(const SelfAttention& job, const float* memory, const SelfAttentionGradients& d,
                             int threads) {
  Team::gather(threads, 2 * cost(job), [&](Team& team) {
    const Kept<const float> kept(job, memory);
    const Rows gradient{d.x, job.width};
    team.for_each_row(job.rows(), [&](Index row) {
      copy_scaled(gradient[row], d.d_output + row * job.width, kept.opening[row], job.width);
    });
    for (Index index = std::ssize(job.layers) - 1; index >= 0; --index) {
      const ConstRows x = index ? kept.layers[index - 1].second.output : ConstRows{job.x, job.width};
      Layer{job, job.layers[index]}.backward(team, x, kept.layers[index], gradient, d.layers[index]);
    }
    gate_backward(job, kept, d);
  });
}

}  // namespace fastdims
