// The Python module. Each function takes keywords only, writes into the tensors that it is given, and
// releases the GIL while it works. The structs in the kernels' headers say what the arguments mean.
#include <chrono>

#include "arguments.h"
#include "attention.h"
#include "bilstm.h"
#include "co_attention.h"
#include "decoder.h"
#include "dropout.h"
#include "matmul.h"
#include "optimizer.h"
#include "pointer_loss.h"
#include "search.h"
#include "self_attention.h"
#include "topk.h"

namespace fastdims {
namespace {

// Raise it with any change to a function's arguments, here and in fastdims/native/library.py.
constexpr int kInterfaceVersion = 2;

using WithoutGil = py::gil_scoped_release;

void require(bool holds, const char* rule) {
  if (!holds) throw py::value_error(rule);
}

void call_matmul(Arguments& in, int threads) {
  const Matrices left = in.matrices("left", "B M K"), right = in.matrices("right", "B K N");
  const Matmul job{
      .batch = in.size("B"),
      .rows = in.size("M"),
      .columns = in.size("N"),
      .depth = in.size("K"),
      .left = left,
      .right = right,
      .out = in.output("out", py::len(in["out"].attr("shape")) == 2 && in.size("B") == 1 ? "M N" : "B M N"),
      .addend = {in.optional_input("bias", "N"), 0},
      .real_rows = in.optional_input<bool>("real_rows", "M"),
      .real_depth = in.optional_input<bool>("real_depth", "K")};
  WithoutGil released;
  matmul(job, threads);
}

void call_dropout(Arguments& in, int threads) {
  const float* x = in.input("x", "N");
  const Dropout job{.size = in.size("N"),
                    .probability = in.get<double>("probability"),
                    .seed = in.get<std::uint64_t>("seed"),
                    .x = x,
                    .out = in.output("out", "N")};
  require(0 <= job.probability && job.probability < 1, "probability must be at least 0 and below 1");
  WithoutGil released;
  dropout(job, threads);
}

// ---- BiLSTM

Bilstm read_bilstm(Arguments& in) {
  const float* x = in.input("x", "B S I");
  const Index width = in.get<Index>("width");
  in.define("H", width);
  for (int multiple : {2, 4, 8}) in.define(std::to_string(multiple) + "H", multiple * width);
  in.define("2", 2);
  auto direction = [&](const std::string& suffix) {
    return LstmWeights<const float>{.input = in.input(("weight_ih" + suffix).c_str(), "4H I"),
                                    .recurrent = in.input(("weight_hh" + suffix).c_str(), "4H H"),
                                    .input_bias = in.input(("bias_ih" + suffix).c_str(), "4H"),
                                    .recurrent_bias = in.input(("bias_hh" + suffix).c_str(), "4H")};
  };
  return {.batch = in.size("B"),
          .steps = in.size("S"),
          .input_width = in.size("I"),
          .width = width,
          .x = x,
          .lengths = in.input<Index>("lengths", "B"),
          .weights = {direction(""), direction("_reverse")}};
}

void call_bilstm_forward(Arguments& in, int threads) {
  const Bilstm layer = read_bilstm(in);
  float* gates = in.optional_output("gates", "B S 8H");
  const BilstmTrace<float> trace{.output = in.output("output", "B S 2H"),
                                 .gates = gates,
                                 .cells = gates ? in.output("cells", "B S 2H") : nullptr};
  const BilstmLastStates last{.hidden = in.output("hidden", "B 2 H"), .cell = in.output("cell", "B 2 H")};
  WithoutGil released;
  bilstm_forward(layer, trace, last, threads);
}

void call_bilstm_backward(Arguments& in, int threads) {
  const Bilstm layer = read_bilstm(in);
  const BilstmTrace<const float> trace{.output = in.input("output", "B S 2H"),
                                       .gates = in.input("gates", "B S 8H"),
                                       .cells = in.input("cells", "B S 2H")};
  auto direction = [&](const std::string& suffix) {
    return LstmWeights<float>{.input = in.output(("d_weight_ih" + suffix).c_str(), "4H I"),
                              .recurrent = in.output(("d_weight_hh" + suffix).c_str(), "4H H"),
                              .input_bias = in.output(("d_bias_ih" + suffix).c_str(), "4H"),
                              .recurrent_bias = in.output(("d_bias_hh" + suffix).c_str(), "4H")};
  };
  const BilstmGradients gradients{.d_output = in.optional_input("d_output", "B S 2H"),
                                  .d_hidden = in.optional_input("d_hidden", "B 2 H"),
                                  .d_cell = in.optional_input("d_cell", "B 2 H"),
                                  .d_x = in.output("d_x", "B S I"),
                                  .d_weights = {direction(""), direction("_reverse")}};
  WithoutGil released;
  bilstm_backward(layer, trace, gradients, threads);
}

// ---- Additive attention

AdditiveAttention read_additive_attention(Arguments& in) {
  const float *query = in.input("query", "B T A"), *keys = in.input("keys", "B S A");
  const float* coverage = in.optional_input("coverage", "B T S");
  return {.batch = in.size("B"),
          .steps = in.size("T"),
          .source = in.size("S"),
          .width = in.size("A"),
          .query = query,
          .keys = keys,
          .vector = in.input("vector", "A"),
          .mask = in.optional_input<bool>("mask", "B S"),
          .coverage = coverage,
          .coverage_weight = coverage ? in.input("coverage_weight", "A") : nullptr};
}

void call_additive_attention_forward(Arguments& in, int threads) {
  const AdditiveAttention job = read_additive_attention(in);
  float* attention = in.output("attention", "B T S");
  WithoutGil released;
  additive_attention_forward(job, attention, threads);
}

void call_additive_attention_backward(Arguments& in, int threads) {
  const AdditiveAttention job = read_additive_attention(in);
  const float* d_scores = in.input("d_scores", "B T S");
  const AdditiveAttentionGradients d{
      .query = in.output("d_query", "B T A"),
      .keys = in.output("d_keys", "B S A"),
      .vector = in.output("d_vector", "A"),
      .coverage = job.coverage ? in.output("d_coverage", "B T S") : nullptr,
      .coverage_weight = job.coverage ? in.output("d_coverage_weight", "A") : nullptr};
  WithoutGil released;
  additive_attention_backward(job, d_scores, d, threads);
}

// ---- Self-attention

// `name` is a flat list, with each layer's tensors in the order of `torch.nn.TransformerEncoderLayer`.
template <class Number>
std::vector<LayerParameters<Number>> read_layers(Arguments& in, const char* name) {
  const py::list tensors = in[name];
  std::vector<LayerParameters<Number>> layers;
  for (std::size_t next = 0; next < tensors.size();) {
    auto pair = [&](const char* weight_shape, const char* bias_shape) {
      return WeightAndBias<Number>{.weight = in.field<Number>(tensors[next++], name, weight_shape),
                                   .bias = in.field<Number>(tensors[next++], name, bias_shape)};
    };
    in.forget("F");
    layers.push_back({.inner = 0,
                      .qkv = pair("3D D", "3D"),
                      .output = pair("D D", "D"),
                      .expand = pair("F D", "F"),
                      .reduce = pair("D F", "D"),
                      .first_norm = pair("D", "D"),
                      .second_norm = pair("D", "D")});
    layers.back().inner = in.size("F");
  }
  return layers;
}

SelfAttention read_self_attention(Arguments& in) {
  const float* x = in.input("x", "B G D");
  in.define("3D", 3 * in.size("D"));
  in.define("1", 1);
  const SelfAttention job{.batch = in.size("B"),
                          .segments = in.size("G"),
                          .width = in.size("D"),
                          .heads = in.get<Index>("heads"),
                          .x = x,
                          .condition = in.input("condition", "B D"),
                          .lengths = in.optional_input<Index>("lengths", "B"),
                          .layers = read_layers<const float>(in, "weights"),
                          .gate = {in.input("gate_weight", "1 D"), in.input("gate_bias", "1")}};
  require(job.heads > 0 && job.width % job.heads == 0, "heads must divide the width");
  require(job.segments > 0 && !job.layers.empty(), "there must be a segment and a layer");
  in.define("K", job.kept_size());
  return job;
}

void call_self_attention_forward(Arguments& in, int threads) {
  const SelfAttention job = read_self_attention(in);
  float *output = in.output("output", "B G D"), *kept = in.output("kept", "K");
  WithoutGil released;
  self_attention_forward(job, output, kept, threads);
}

void call_self_attention_backward(Arguments& in, int threads) {
  const SelfAttention job = read_self_attention(in);
  const float* kept = in.input("kept", "K");
  const SelfAttentionGradients d{.d_output = in.input("d_output", "B G D"),
                                 .x = in.output("d_x", "B G D"),
                                 .condition = in.output("d_condition", "B D"),
                                 .layers = read_layers<float>(in, "d_weights"),
                                 .gate = {in.output("d_gate_weight", "1 D"), in.output("d_gate_bias", "1")}};
  constexpr auto kInner = &LayerParameters<const float>::inner;
  require(std::ranges::equal(job.layers, d.layers, {}, kInner, &LayerParameters<float>::inner),
          "d_weights must have the shapes of weights");
  WithoutGil released;
  self_attention_backward(job, kept, d, threads);
}

// ---- Co-attention

CoAttention read_co_attention(Arguments& in) {
  auto side = [&](const std::string& name, const std::string& steps) {
    const float* states = in.input(name.c_str(), "B " + steps + " D");
    return CoAttentionSide{
        .steps = in.size(steps),
        .states = states,
        .lengths = in.optional_input<Index>((name + "_lengths").c_str(), "B"),
        .projection = {in.input((name + "_weight").c_str(), "D D"), in.input((name + "_bias").c_str(), "D")}};
  };
  const CoAttentionSide longer = side("long", "S"), shorter = side("short", "G");
  return {.batch = in.size("B"),
          .width = in.size("D"),
          .softmax = in.get<bool>("softmax"),
          .longer = longer,
          .shorter = shorter};
}

template <class Number>
CoAttentionTrace<Number> read_co_attention_trace(Arguments& in) {
  return {.projected = in.field<Number>("projected", "B G D"),
          .keys = in.field<Number>("keys", "B G D"),
          .over_short = in.field<Number>("over_short", "B G S"),
          .over_long = in.field<Number>("over_long", "B G S")};
}

void call_co_attention_forward(Arguments& in, int threads) {
  const CoAttention job = read_co_attention(in);
  const auto trace = read_co_attention_trace<float>(in);
  float *long_output = in.output("long_output", "B S D"), *short_output = in.output("short_output", "B G D");
  WithoutGil released;
  co_attention_forward(job, long_output, short_output, trace, threads);
}

void call_co_attention_backward(Arguments& in, int threads) {
  const CoAttention job = read_co_attention(in);
  const auto trace = read_co_attention_trace<const float>(in);
  auto side = [&](const std::string& name, const char* shape) {
    return CoAttentionSideGradients{.d_output = in.input((name + "_output").c_str(), shape),
                                    .states = in.output(name.c_str(), shape),
                                    .projection = {in.output((name + "_weight").c_str(), "D D"),
                                                   in.output((name + "_bias").c_str(), "D")}};
  };
  const CoAttentionSideGradients d_long = side("d_long", "B S D"), d_short = side("d_short", "B G D");
  WithoutGil released;
  co_attention_backward(job, trace, d_long, d_short, threads);
}

// ---- Decoder

Decoder read_decoder(Arguments& in) {
  const float *values = in.input("values", "B G S M"), *keys = in.input("keys", "B G S A");
  require(in.size("G") == 1 || in.size("G") == 2, "there must be 1 or 2 versions of the article");
  in.define("A+G-1", in.size("A") + in.size("G") - 1);
  const float* query = in.input("query", "A+G-1 H");
  in.define("4H", 4 * in.size("H"));
  in.define("H+M", in.size("H") + in.size("M"));
  const Decoder decoder{.batch = in.size("B"),
                        .source = in.size("S"),
                        .versions = in.size("G"),
                        .width = in.size("H"),
                        .value_width = in.size("M"),
                        .key_width = in.size("A"),
                        .initial = in.input("initial", "B H+M"),
                        .values = values,
                        .keys = keys,
                        .source_lengths = in.input<Index>("source_lengths", "B"),
                        .recurrent = in.input("recurrent", "4H H+M"),
                        .query = query,
                        .query_bias = in.input("query_bias", "A+G-1"),
                        .score = in.input("score", "A"),
                        .coverage = in.optional_input("coverage_weight", "A")};
  in.define("C", decoder.coverage_width());
  return decoder;
}

template <class Number>
DecoderTrace<Number> read_trace(Arguments& in) {
  auto field = [&](const char* name, const char* shape) { return in.field<Number>(name, shape); };
  Number* states = field("states", "B T H+M");
  return {.steps = in.size("T"),
          .lengths = in.input<Index>("lengths", "B"),
          .states = states,
          .attention = field("attention", "B T S"),
          .gates = field("gates", "B T 4H"),
          .cells = field("cells", "B T H"),
          .queries = field("queries", "B T A+G-1"),
          .coverage = field("coverage", "B T C")};
}

void call_decoder_forward(Arguments& in, int threads) {
  const Decoder decoder = read_decoder(in);
  const float* inputs = in.input("inputs", "B T 4H");
  const DecoderTrace<float> trace = read_trace<float>(in);
  WithoutGil released;
  decoder_forward(decoder, inputs, trace, threads);
}

void call_decoder_backward(Arguments& in, int threads) {
  const Decoder decoder = read_decoder(in);
  const DecoderTrace<const float> trace = read_trace<const float>(in);
  const DecoderGradients d{.d_states = in.input("d_states", "B T H+M"),
                           .d_attention = in.input("d_attention", "B T S"),
                           .gates = in.output("d_gates", "B T 4H"),
                           .queries = in.output("d_queries", "B T A+G-1"),
                           .initial = in.output("d_initial", "B H+M"),
                           .values = in.output("d_values", "B G S M"),
                           .keys = in.output("d_keys", "B G S A"),
                           .score = in.output("d_score", "A"),
                           .coverage = in.output("d_coverage_weight", "A")};
  WithoutGil released;
  decoder_backward(decoder, trace, d, threads);
}

// ---- Pointer and search

Vocabulary read_vocabulary(Arguments& in) {
  const float* weight = in.input("weight", "V D");
  require(in.size("V") > 0, "weight must have a row for at least one word");
  return {
      .size = in.size("V"), .width = in.size("D"), .weight = weight, .bias = in.optional_input("bias", "V")};
}

PointerLoss read_pointer_loss(Arguments& in) {
  const float* hidden = in.input("hidden", "B T D");
  const Index* source_ids = in.input<Index>("source_ids", "B S");
  return {.batch = in.size("B"),
          .steps = in.size("T"),
          .source = in.size("S"),
          .ignore_index = in.get<Index>("ignore_index"),
          .vocabulary = read_vocabulary(in),
          .hidden = hidden,
          .gate_logit = in.input("gate_logit", "B T"),
          .source_ids = source_ids,
          .target = in.input<Index>("target", "B T")};
}

template <class Number>
PointerLossTerms<Number> read_loss_terms(Arguments& in) {
  return {.generated_share = in.field<Number>("generated_share", "B T"),
          .copy_factor = in.field<Number>("copy_factor", "B T"),
          .mean_weight = in.has("mean_weight") ? in.field<Number>("mean_weight", "B T D") : nullptr};
}

WeightAndBias<float> read_vocabulary_gradient(Arguments& in) {
  if (!in.has("d_weight")) return {};
  return {.weight = in.output("d_weight", "V D"), .bias = in.output("d_bias", "V")};
}

void call_pointer_loss_forward(Arguments& in, int threads) {
  const PointerLoss job = read_pointer_loss(in);
  const auto terms = read_loss_terms<float>(in);
  const PointerLossForward forward{.attention = in.input("attention", "B T S"),
                                   .impossible_loss = in.get<float>("impossible_loss"),
                                   .largest_copy_factor = in.get<float>("largest_copy_factor"),
                                   .loss = in.output("loss", "B T"),
                                   .lse = in.output("lse", "B T"),
                                   .d_vocabulary = read_vocabulary_gradient(in),
                                   .smoothing = in.get<float>("smoothing")};
  WithoutGil released;
  pointer_loss_forward(job, forward, terms, threads);
}

void call_pointer_loss_backward(Arguments& in, int threads) {
  const PointerLoss job = read_pointer_loss(in);
  const auto terms = read_loss_terms<const float>(in);
  const PointerLossGradients d{.d_loss = in.optional_input("d_loss", "B T"),
                               .d_lse = in.optional_input("d_lse", "B T"),
                               .hidden = terms.mean_weight ? in.output("d_hidden", "B T D") : nullptr,
                               .gate_logit = in.output("d_gate_logit", "B T"),
                               .attention = in.output("d_attention", "B T S"),
                               .vocabulary = read_vocabulary_gradient(in),
                               .upstream = in.output("upstream", "")};
  WithoutGil released;
  pointer_loss_backward(job, terms, d, threads);
}

void call_pointer_topk(Arguments& in, int threads) {
  const float* attention = in.input("attention", "B T S");
  const Index* banned = in.optional_input<Index>("banned", "B T N");
  float* log_probs = in.output("log_probs", "B T k");
  const PointerTopk job{.batch = in.size("B"),
                        .steps = in.size("T"),
                        .source = in.size("S"),
                        .ban_count = banned ? in.size("N") : 0,
                        .k = in.size("k"),
                        .vocabulary = read_vocabulary(in),
                        .hidden = in.input("hidden", "B T D"),
                        .gate_logit = in.input("gate_logit", "B T"),
                        .attention = attention,
                        .source_ids = in.input<Index>("source_ids", "B S"),
                        .banned = banned,
                        .log_probs = log_probs,
                        .ids = in.output<Index>("ids", "B T k")};
  require(job.k > 0, "k must be at least 1");
  WithoutGil released;
  pointer_topk(job, threads);
}

void call_search(Arguments& in, int threads) {
  const Decoder decoder = read_decoder(in);
  const float* embedding = in.input("embedding", "W E");
  const Index* repeatable = in.optional_input<Index>("repeatable", "B R");
  Index* words = in.output<Index>("words", "B n L");
  in.define("1", 1);
  in.define("H+M+E", in.size("H+M") + in.size("E"));
  std::vector<Index> never;
  for (py::handle id : in["never"]) never.push_back(id.cast<Index>());
  const Search job{.decoder = decoder,
                   .vocabulary = read_vocabulary(in),
                   .rules = {.beams = in.get<Index>("beams"),
                             .n_best = in.size("n"),
                             .min_length = in.get<Index>("min_length"),
                             .max_length = in.size("L"),
                             .no_repeat_ngram = in.get<Index>("no_repeat_ngram"),
                             .length_penalty = in.get<double>("length_penalty"),
                             .bos = in.get<Index>("bos"),
                             .eos = in.get<Index>("eos"),
                             .pad = in.get<Index>("pad"),
                             .never = never},
                   .embedded_words = in.size("W"),
                   .embedding_width = in.size("E"),
                   .unknown = in.get<Index>("unknown"),
                   .sigmoid_readout = in.get<bool>("sigmoid_readout"),
                   .embedding = embedding,
                   .inputs = in.input("inputs", "4H E"),
                   .inputs_bias = in.input("inputs_bias", "4H"),
                   .readout = in.input("readout", "D H+M"),
                   .readout_bias = in.input("readout_bias", "D"),
                   .gate = in.input("gate", "1 H+M+E"),
                   .gate_bias = *in.input("gate_bias", "1"),
                   .source_ids = in.input<Index>("source_ids", "B S"),
                   .repeatable_count = repeatable ? in.size("R") : 0,
                   .repeatable = repeatable,
                   .words = words,
                   .scores = in.output("scores", "B n")};
  require(std::min({job.rules.beams, job.rules.n_best, job.rules.max_length}) > 0,
          "the search needs a beam and a step");
  require(std::min({job.rules.bos, job.rules.no_repeat_ngram, job.unknown}) >= 0,
          "ids and sizes must not be negative");
  require(job.unknown < job.embedded_words, "the unknown word must have an embedding");

  // A long search lets Python handle Ctrl-C. Taking the GIL may mean a wait, so this is rare.
  auto last_check = std::chrono::steady_clock::now();
  auto check_signals = [&] {
    if (std::chrono::steady_clock::now() - last_check < std::chrono::milliseconds(200)) return;
    py::gil_scoped_acquire held;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    last_check = std::chrono::steady_clock::now();
  };
  WithoutGil released;
  search(job, threads, check_signals);
}

// ---- Optimizer

// `tensor` is None, dense, or sparse in its rows.
Gradient read_gradient(Arguments& in, py::handle tensor, Index start, Index size) {
  require(0 <= start && 0 <= size && start + size <= in.size("N"), "a parameter must lie within the buffers");
  if (tensor.is_none()) return {.start = start, .size = size, .values = nullptr};
  require(tensor.attr("numel")().cast<Index>() == size, "a gradient must be as large as its parameter");
  if (!tensor.attr("is_sparse").cast<bool>())
    return {.start = start, .size = size, .values = in.input(tensor.attr("reshape")(-1), "gradient", "_")};

  require(tensor.attr("sparse_dim")().cast<int>() == 1, "a sparse gradient must be sparse in its rows alone");
  const py::object rows = tensor.attr("_indices")();
  return {.start = start,
          .size = size,
          .values = in.input(tensor.attr("_values")().attr("reshape")(-1), "gradient", "_"),
          .is_sparse = true,
          .rows = in.input<Index>(rows, "a gradient's rows", "_ _"),
          .entries = rows.attr("numel")().cast<Index>(),
          .row_width = size / std::max<Index>(py::len(tensor), 1)};
}

void call_optimizer_step(Arguments& in, int threads) {
  Update update{.gradients = {},
                .weights = in.output("weights", "N"),
                .squares = in.output("squares", "N"),
                .momentum = in.optional_output("momentum", "N"),
                .step = in.get<double>("step"),
                .learning_rate = in.get<double>("learning_rate"),
                .gradient_scale = in.get<double>("gradient_scale"),
                .clip_value = in.get<double>("clip_value"),
                .weight_decay = in.get<double>("weight_decay"),
                .beta1 = in.get<double>("beta1"),
                .beta2 = in.get<double>("beta2"),
                .epsilon = in.get<double>("epsilon")};
  const py::list gradients = in["gradients"], starts = in["starts"], sizes = in["sizes"];
  require(gradients.size() == starts.size() && gradients.size() == sizes.size(),
          "each parameter needs a gradient");
  for (std::size_t index = 0; index < gradients.size(); ++index)
    update.gradients.push_back(
        read_gradient(in, gradients[index], starts[index].cast<Index>(), sizes[index].cast<Index>()));
  WithoutGil released;
  optimizer_step(update, threads);
}

}  // namespace

PYBIND11_MODULE(FASTDIMS_MODULE, module) {
  module.attr("INTERFACE_VERSION") = kInterfaceVersion;
  // For tests, whose jobs are small. It returns the earlier cost.
  module.def("share_jobs_from", [](double cost) { return Team::least_shared_cost.exchange(cost); });
  auto define = [&](const char* name, void (*call)(Arguments&, int)) {
    module.def(name, [call](const py::kwargs& values) {
      Arguments arguments(values);
      call(arguments, std::max(1, arguments.get<int>("threads")));
    });
  };
  define("additive_attention_backward", call_additive_attention_backward);
  define("additive_attention_forward", call_additive_attention_forward);
  define("bilstm_backward", call_bilstm_backward);
  define("bilstm_forward", call_bilstm_forward);
  define("co_attention_backward", call_co_attention_backward);
  define("co_attention_forward", call_co_attention_forward);
  define("decoder_backward", call_decoder_backward);
  define("decoder_forward", call_decoder_forward);
  define("dropout", call_dropout);
  define("matmul", call_matmul);
  define("optimizer_step", call_optimizer_step);
  define("pointer_loss_backward", call_pointer_loss_backward);
  define("pointer_loss_forward", call_pointer_loss_forward);
  define("pointer_topk", call_pointer_topk);
  define("search", call_search);
  define("self_attention_backward", call_self_attention_backward);
  define("self_attention_forward", call_self_attention_forward);
}

}  // namespace fastdims
