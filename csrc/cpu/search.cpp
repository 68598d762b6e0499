#include "search.h"

#include "lstm_cell.h"
#include "topk.h"

namespace fastdims {
namespace {

constexpr Index kGroupBeams = 8 * kTileRows;  // beams that share one reading of the weights

// What a beam hands on to those that continue it. Row b * K + k is beam k of article b.
struct Carried {
  Scratch states, cells, covered;

  Carried(const Decoder& decoder, Index rows)
      : states(zeros(rows, decoder.state_width())),
        cells(zeros(rows, decoder.width)),
        covered(zeros(rows, decoder.coverage_width())) {}
};

class Searcher {
 public:
  Searcher(const Search& job, Team& team)
      : job_(job),
        decoder_(job.decoder),
        team_(team),
        beam_count_(job.rules.beams),
        rows_(decoder_.batch * beam_count_),
        cell_weights_(decoder_.state_width() + job.embedding_width, 4 * decoder_.width),
        query_weights_(decoder_.width, decoder_.query_width()),
        readout_weights_(decoder_.state_width(), job.vocabulary.width),
        earlier_(decoder_, rows_),
        now_(decoder_, rows_),
        attention_(rows_, decoder_.source),
        hidden_(rows_, job.vocabulary.width),
        gate_logits_(rows_),
        log_probs_(rows_ * (beam_count_ + 1)),
        ids_(rows_ * (beam_count_ + 1)),
        sources_(decoder_.batch) {
    team.run(2, [&](Index part) { part == 0 ? pack_recurrent_weights() : pack_other_weights(); });
    team.run(decoder_.batch, [&](Index article) {
      sources_[article] =
          SourceWords(std::span(job.source_ids + article * decoder_.source, decoder_.length(article)));
      copy(earlier_.states[article * beam_count_], decoder_.initial + article * decoder_.state_width(),
           decoder_.state_width());
    });
    for (Index article = 0; article < decoder_.batch; ++article) {
      std::optional<std::span<const Index>> repeatable;
      if (job.repeatable)
        repeatable = std::span(job.repeatable + article * job.repeatable_count, job.repeatable_count);
      beams_.emplace_back(job.rules, repeatable);
      if (decoder_.length(article) > 0) running_.push_back(article);
    }
  }

  bool is_done() const { return running_.empty(); }

  void step() {
    const Index articles = running_.size(), k = beam_count_ + 1;
    const Index groups =
        std::min(articles, round_up(divide_up(articles * beam_count_, kGroupBeams), team_.size()));
    auto group_of = [&](Index group) {
      const Slice slice(articles, groups, group);
      return std::span(running_).subspan(slice.begin, slice.size());
    };

    team_.run(groups, [&](Index group) { decode(group_of(group)); });
    std::swap(earlier_, now_);
    find_best_words(team_, job_.vocabulary, queries(), k);
    team_.run(groups, [&](Index group) {
      for (Index article : group_of(group))
        beams_[article].advance(&log_probs_[article * beam_count_ * k], &ids_[article * beam_count_ * k]);
    });
    std::erase_if(running_, [&](Index article) { return beams_[article].is_done(); });
  }

  void write_results() const {
    const SearchRules& rules = job_.rules;
    std::fill_n(job_.scores, decoder_.batch * rules.n_best, -kInfinity);
    std::fill_n(job_.words, decoder_.batch * rules.n_best * rules.max_length, rules.pad);
    for (Index article = 0; article < decoder_.batch; ++article) {
      Index index = article * rules.n_best;
      for (const Hypothesis& hypothesis : beams_[article].finished()) {
        std::ranges::copy(hypothesis.words, job_.words + index * rules.max_length);
        job_.scores[index++] = hypothesis.score;
      }
    }
  }

 private:
  void pack_recurrent_weights() {
    cell_weights_.set_rows(0, decoder_.state_width(),
                           transposed({decoder_.recurrent, decoder_.state_width()}));
  }

  void pack_other_weights() {
    const Index state_width = decoder_.state_width();
    cell_weights_.set_rows(state_width, job_.embedding_width,
                           transposed({job_.inputs, job_.embedding_width}));
    query_weights_.set_rows(0, decoder_.width, transposed({decoder_.query, decoder_.width}));
    readout_weights_.set_rows(0, state_width, transposed({job_.readout, state_width}));
  }

  // Eq. 11-16 for the living beams of these articles, which are always an article's first few.
  void decode(std::span<const Index> articles) {
    const Index width = decoder_.width, state_width = decoder_.state_width(),
                embedding_width = job_.embedding_width;
    std::vector<Index> rows, parents;
    Scratch states(articles.size() * beam_count_, state_width + embedding_width);  // each with its last word
    for (Index article : articles)
      for (Index beam = 0; beam < beam_count_ && beams_[article].is_alive(beam); ++beam) {
        const Index word = beams_[article].last_word(beam),
                    parent = article * beam_count_ + beams_[article][beam].parent;
        const float* embedded =
            job_.embedding + (word < job_.embedded_words ? word : job_.unknown) * embedding_width;
        copy(states[rows.size()], earlier_.states[parent], state_width);
        copy(states[rows.size()] + state_width, embedded, embedding_width);
        rows.push_back(article * beam_count_ + beam);
        parents.push_back(parent);
      }

    const Index count = rows.size();
    Scratch sums(count, 4 * width), projected(count, decoder_.query_width()),
        readouts(count, job_.vocabulary.width);
    cell_weights_.multiply(count, strided(states), sums, {job_.inputs_bias, 0});
    for (Index index = 0; index < count; ++index) {
      lstm_cell({.width = width,
                 .sums = sums[index],
                 .earlier_cell = earlier_.cells[parents[index]],
                 .gates = sums[index],
                 .cell = now_.cells[rows[index]],
                 .hidden = states[index]});
      copy(now_.covered[rows[index]], earlier_.covered[parents[index]], decoder_.coverage_width());
    }

    query_weights_.multiply(count, strided(states), projected, {decoder_.query_bias, 0});
    Scratch shares(beam_count_, decoder_.source);
    for (Index first = 0, end = 0; first < count; first = end) {
      const Index article = rows[first] / beam_count_;
      while (end < count && rows[end] / beam_count_ == article) ++end;
      read_article(decoder_, {.article = article,
                              .count = end - first,
                              .projected = projected.from(first),
                              .covered = now_.covered.from(rows[first]),
                              .attention = attention_.from(rows[first]),
                              .context = states.from(first, width),
                              .shares = shares});
    }

    readout_weights_.multiply(count, strided(states), readouts, {job_.readout_bias, 0});
    for (Index index = 0; index < count; ++index) {
      const Index row = rows[index];
      for_each_vector(job_.vocabulary.width, [&](auto lanes) {
        const Vector readout = lanes.load(readouts[index]);
        lanes.store(hidden_[row], job_.sigmoid_readout ? sigmoid(readout) : tanh(readout));
      });
      gate_logits_[row] = dot(states[index], job_.gate, state_width + embedding_width) + job_.gate_bias;
      copy(now_.states[row], states[index], state_width);
      add_scaled(now_.covered[row], attention_[row], 1, decoder_.coverage_width());
    }
  }

  std::vector<WordQuery> queries() {
    std::vector<WordQuery> living;
    for (Index article : running_)
      for (Index beam = 0; beam < beam_count_ && beams_[article].is_alive(beam); ++beam) {
        const Index row = article * beam_count_ + beam;
        living.push_back({.hidden = hidden_[row],
                          .gate_logit = gate_logits_[row],
                          .attention = attention_[row],
                          .source = &sources_[article],
                          .banned = beams_[article][beam].banned,
                          .log_probs = &log_probs_[row * (beam_count_ + 1)],
                          .ids = &ids_[row * (beam_count_ + 1)]});
      }
    return living;
  }

  const Search& job_;
  const Decoder& decoder_;
  Team& team_;
  const Index beam_count_, rows_;
  // Packed anew for each search, so they follow weights that were trained or loaded since the last.
  PackedMatrix cell_weights_, query_weights_, readout_weights_;
  Carried earlier_, now_;
  Scratch attention_, hidden_;
  std::vector<float> gate_logits_, log_probs_;
  std::vector<Index> ids_;
  std::vector<SourceWords> sources_;
  std::vector<Beams> beams_;
  std::vector<Index> running_;
};

}  // namespace

void search(const Search& job, int threads, const std::function<void()>& between_steps) {
  const double cost = double(job.decoder.batch * job.rules.beams + kLanes) * job.rules.max_length *
                      (job.vocabulary.size + 8 * job.decoder.state_width()) * job.vocabulary.width;
  Team::gather(threads, cost, [&](Team& team) {
    Searcher searcher(job, team);
    for (; !searcher.is_done(); between_steps()) searcher.step();
    searcher.write_results();
  });
}

}  // namespace fastdims
