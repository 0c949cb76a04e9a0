#include "csrc/ops/attend_spans.h"

#include <cmath>
#include <numbers>

namespace windlass {
namespace {

// A few tokens give too few tasks, so their positions are split and the parts merged afterwards.
// The split depends on nothing but the sequence, so the number of threads changes no result.
constexpr int kMostParts = 32;

int first_page_seen(int index, int window) { return std::max(0, index - window + 1) / kPageTokens; }

// Query rows of one sequence. Row r is token r / group, and head r % group of a KV head's group.
struct QueryBlock {
  int first_row, rows;
  int like_rows;     // as which it rounds: a token beside its draft must do as it would alone
  int token_offset;  // from a token's row of the queries to its row of the batch
  int begin, end;    // the positions that any row sees, from the start of a page
  int parts, part_length;
  int first_part;     // among those of all blocks
  int first_partial;  // among the rows of all parts that await merging
};

class Attention {
 public:
  Attention(Processor& cpu, Input queries, float scale, const KvCache& kv, const Batch& batch,
            Output out, Vector sinks, const Gathering* gathering)
      : cpu_(cpu),
        queries_(queries),
        scale_(scale),
        kv_(kv),
        batch_(batch),
        out_(out),
        sinks_(sinks),
        gathering_(gathering),
        group_(queries.width / kv.key_size / kv.heads) {}

  // A token with rows of its own shares no task with another.
  void add_span(Span span) {
    const bool splits = span.count <= kSmallStep;
    int shared = 0;
    while (shared < span.count && !gathered(span.first + shared)) ++shared;
    if (shared) add_blocks({span.first, shared}, splits);
    for (int i = shared; i < span.count; ++i) add_blocks({span.first + i, 1}, splits);
  }

  void add_blocks(Span span, bool splits) {
    const int first = tokens_ * group_, end = first + span.count * group_;
    const int step = rows_per_attention_task(cpu_, end - first), offset = span.first - tokens_;
    const int shortest_part = (kv_.latent ? 1 : 4) * kPageTokens;
    for (int row = first; row < end; row += step) {
      const int rows = std::min(step, end - row);
      const int begin =
          first_page_seen(batch_.index[row / group_ + offset], kv_.window) * kPageTokens;
      const int length = visible((row + rows - 1) / group_ + offset) - begin;
      const int most_parts = splits ? kMostParts : 1;
      const int wanted = std::min(divide_up(length, shortest_part), most_parts);
      const int part_length = round_up(divide_up(length, wanted), kPageTokens);
      const int parts = divide_up(length, part_length);
      const int first_part = static_cast<int>(block_of_part_.size());
      block_of_part_.resize(first_part + parts, static_cast<int>(blocks_.size()));
      blocks_.push_back({row, rows, splits ? group_ : rows, offset, begin, begin + length, parts,
                         part_length, first_part, partial_rows_});
      if (parts == 1) continue;
      partial_rows_ += parts * rows;
      for (int i = 0; i < rows; i += kMergeRows) merges_.push_back({block_of_part_.back(), i});
    }
    tokens_ += span.count;
  }

  void run() {
    partials_ = cpu_.partials.take<float>(size_t(partial_rows_) * kv_.heads * partial_floats());
    const int parts = static_cast<int>(block_of_part_.size());
    const int merges = static_cast<int>(merges_.size());
    const auto attending = [&](Claim claim) {
      const QueryBlock& block = blocks_[block_of_part_[claim.task % parts]];
      attend(block, claim.task / parts, claim.task % parts - block.first_part, claim.thread);
    };
    const auto merging = [&](Claim claim) {
      const auto [place, first] = merges_[claim.task % merges];
      for (int i = first; i < std::min(first + kMergeRows, blocks_[place].rows); ++i) {
        merge(blocks_[place], claim.task / merges, i);
      }
    };
    cpu_.pool.run({Stage(kv_.heads * parts, attending), Stage(kv_.heads * merges, merging)});
  }

 private:
  static constexpr int kMergeRows = 4;

  int gathered(int token) const { return gathering_ ? gathering_->count(token) : 0; }
  int visible(int token) const {
    const int count = gathered(token);
    return count ? count : batch_.index[token] + 1;
  }

  template <class T>
  T* head_of(Rows<T> rows, int size, int row, int kv_head) const {
    return rows[row / group_] + (kv_head * group_ + row % group_) * size;
  }

  // A part's result for a row is its values, then their weight in a cache line of its own.
  size_t partial_floats() const { return kv_.value_size + 16; }
  float* partial(const QueryBlock& block, int kv_head, int part, int i) const {
    const size_t row =
        size_t(kv_head) * partial_rows_ + block.first_partial + part * block.rows + i;
    return partials_ + row * partial_floats();
  }

  void attend(const QueryBlock& block, int kv_head, int part, int thread) const {
    AttentionTask task;
    const int token = block.first_row / group_ + block.token_offset;
    task.kv = kv_.head_for(batch_, token, kv_head);
    task.begin = block.begin + part * block.part_length;
    task.end = std::min(task.begin + block.part_length, block.end);
    task.rows = block.rows;
    task.scale = scale_;
    task.window = kv_.window;
    task.has_sinks = part == 0 && !sinks_.empty();
    for (int i = 0; i < block.rows; ++i) {
      const int row = block.first_row + i;
      task.queries[i] = head_of(queries_, kv_.key_size, row, kv_head);
      task.visible[i] = visible(row / group_ + block.token_offset);
      if (task.has_sinks) {
        task.log2_weight[i] =
            sinks_[kv_head * group_ + row % group_] * std::numbers::log2e_v<float>;
      }
      task.out[i] = block.parts > 1 ? partial(block, kv_head, part, i)
                                    : head_of(out_, kv_.value_size, row, kv_head);
    }
    if (gathered(token)) {
      run_gathered(task, token, kv_head, thread);
    } else {
      run_attention_task(cpu_, task, block.like_rows, thread);
    }
    if (block.parts == 1) return;
    for (int i = 0; i < block.rows; ++i) task.out[i][kv_.value_size] = task.log2_weight[i];
  }

  // A few pages at a time, which stay in the thread's cache.
  void run_gathered(AttentionTask& task, int token, int kv_head, int thread) const {
    static constexpr int32_t kPages[] = {0, 1, 2, 3};
    constexpr int kStretch = std::size(kPages) * kPageTokens,
                  kPageRoom = 2 * kMaxHeadSize * kPageTokens;
    static_assert(std::size(kPages) * kPageRoom * sizeof(Half) <=
                  Processor::kBlockFloats * sizeof(float));
    task.kv.first_page = reinterpret_cast<Half*>(cpu_.block(thread, 0));
    task.kv.page_stride = kPageRoom;
    task.kv.pages = kPages;
    for (int first = task.begin, end = task.end; first < end; first += kStretch) {
      task.begin = 0;
      task.end = std::min(kStretch, end - first);
      std::fill_n(task.visible, task.rows, task.end);
      gathering_->copy(token, kv_head, first, task.end, task.kv);
      run_attention_task(cpu_, task, group_, thread);
      task.resumes = true;
    }
  }

  void merge(const QueryBlock& block, int kv_head, int i) const {
    float weights[kMostParts] = {}, total = 0;
    for (int part = 0; part < block.parts; ++part) {
      weights[part] = partial(block, kv_head, part, i)[kv_.value_size];
    }
    const float peak = *std::max_element(weights, weights + block.parts);
    for (float& weight : std::span(weights, block.parts))
      total += weight = std::exp2(weight - peak);
    float* out = head_of(out_, kv_.value_size, block.first_row + i, kv_head);
    for (int part = 0; part < block.parts; ++part) {
      cpu_.kernels.scale_into(partial(block, kv_head, part, i), weights[part] / total, part > 0,
                              kv_.value_size, out);
    }
  }

  Processor& cpu_;
  Input queries_;
  float scale_;
  const KvCache& kv_;
  const Batch& batch_;
  Output out_;
  Vector sinks_;
  const Gathering* gathering_;
  int group_;
  int tokens_ = 0, partial_rows_ = 0;
  std::vector<QueryBlock> blocks_;
  std::vector<int> block_of_part_;
  std::vector<std::pair<int, int>> merges_;  // a block, and the first of some of its rows
  float* partials_ = nullptr;
};

}  // namespace

std::vector<Span> spans_of(const Batch& batch, int tokens, int pages, int window) {
  require(std::ssize(batch.index) == tokens && std::ssize(batch.sequence) == tokens &&
              batch.rotation.count == tokens,
          "a batch must describe each token");
  std::vector<Span> spans;
  for (int token = 0; token < tokens; ++token) {
    const bool continues = token > 0 && batch.sequence[token] == batch.sequence[token - 1] &&
                           batch.index[token] - int64_t{1} == batch.index[token - 1];
    if (!continues) spans.push_back({token, 0});
    ++spans.back().count;
  }
  for (const auto [first, count] : spans) {
    const int sequence = batch.sequence[first], last = batch.index[first + count - 1];
    require(sequence >= 0 && sequence < batch.page_table.count && batch.index[first] >= 0 &&
                last / kPageTokens < batch.page_table.width,
            "a token lies outside the page table");
    const std::span table(batch.page_table[sequence], last / kPageTokens + 1);
    for (const int page : table.subspan(first_page_seen(batch.index[first], window))) {
      require(page >= 0 && page < pages, "the page table names no known page");
    }
  }
  return spans;
}

std::vector<Span> pieces_to_store(const KvCache& kv, const Batch& batch,
                                  std::span<const Span> spans) {
  // A cache line of transposed keys, or all the slots that share bytes.
  const int unit = kv.key_bits == 16 && kv.value_bits == 16 ? 32 : kPageTokens;
  std::vector<Span> pieces;
  for (const auto [first, count] : spans) {
    for (int token = first; token < first + count; token += pieces.back().count) {
      pieces.push_back({token, std::min(unit - batch.index[token] % unit, first + count - token)});
    }
  }
  return pieces;
}

int rows_per_attention_task(const Processor& cpu, int rows) {
  // Each page becomes bfloat16 first, which takes many rows to repay.
  if (cpu.kernels.rounds) return kMaxQueryRows;
  return std::min(48, round_up(divide_up(rows, divide_up(rows, 48)), 12));
}

void run_attention_task(const Processor& cpu, AttentionTask& task, int like_rows, int thread) {
  task.workspace = cpu.workspace(thread);
  const bool halves = cpu.kernels.rounds && like_rows >= 32 && task.kv.key_size % 32 == 0 &&
                      task.kv.value_size % 32 == 0;
  (halves ? cpu.kernels.attention->attend_halves : cpu.kernels.attention->attend)(task);
}

void attend_spans(Processor& cpu, Input queries, float scale, const KvCache& kv, const Batch& batch,
                  std::span<const Span> spans, Output out, Vector sinks,
                  const Gathering* gathering) {
  Attention attention(cpu, queries, scale, kv, batch, out, sinks, gathering);
  for (const Span span : spans) attention.add_span(span);
  attention.run();
}

}  // namespace windlass
