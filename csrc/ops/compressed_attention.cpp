#include "csrc/ops/compressed_attention.h"

#include "csrc/ops/selected_rows.h"

namespace windlass {
namespace {

// A token's rows are its window, oldest first, and then its pooled keys. A slot holds the last
// window - 1 rows in the same order.
class WindowAndKeys final : public Gathering {
 public:
  WindowAndKeys(Rows<Half> recent, Rows<Half> states, std::span<const StatePass> passes, int window,
                const PooledPages* keys, const Batch& batch)
      : recent_(recent),
        states_(states),
        passes_(passes),
        window_(window),
        keys_(keys),
        batch_(batch) {}

  int count(int token) const override {
    const int pooled = keys_ ? keys_->count(token) : 0;
    return in_window(token) + (selects(token) ? batch_.selected.width : pooled);
  }

  void copy(int token, int, int first, int count, const KvHead& out) const override {
    const StatePass& pass = pass_of(passes_, token);
    const int near = in_window(token), size = recent_.width;
    for (int i = 0; i < count; ++i) {
      const int number = first + i - near;
      const Half* from =
          number < 0 ? row(pass, token + 1 + number)
                     : keys_->key(token, selects(token) ? batch_.selected[token][number] : number);
      std::copy_n(
          from, size,
          out.first_page + out.pages[i / kPageTokens] * out.page_stride + i % kPageTokens * size);
    }
  }

  // Leaves in a slot what the rows from `stop` on will need.
  void keep(const StatePass& pass, int stop, int slot) const {
    for (int back = std::min(batch_.index[stop - 1] + 1, window_ - 1); back > 0; --back) {
      std::copy_n(row(pass, stop - back), recent_.width, kept(slot, back));
    }
  }

 private:
  int in_window(int token) const { return std::min(batch_.index[token] + 1, window_); }
  bool selects(int token) const {
    return batch_.selected_group && keys_->count(token) > batch_.selected.width;
  }
  Half* kept(int slot, int back) const {
    return states_[slot] + (window_ - 1 - back) * recent_.width;
  }
  const Half* row(const StatePass& pass, int token) const {
    return token >= pass.first ? recent_[token] : kept(pass.source, pass.first - token);
  }

  Rows<Half> recent_, states_;
  std::span<const StatePass> passes_;
  int window_;
  const PooledPages* keys_;
  const Batch& batch_;
};

}  // namespace

void compressed_attention(Processor& cpu, Output queries, Output rows, const CompressedHeads& heads,
                          Rows<Half> states, Rows<const int32_t> table, const PooledPages* keys,
                          const Batch& batch, Output out) {
  const int tokens = queries.count, size = static_cast<int>(heads.row_norm.size());
  const int turned = batch.rotation.width;
  require(size > 0 && size % kGroup == 0 && size <= kMaxHeadSize && turned <= size &&
              heads.window > 1 && heads.queries > 0,
          "compressed attention needs a window, and heads of a multiple of 32 up to 512");
  require(queries.width == heads.queries * size && out.is(tokens, queries.width) &&
              rows.count == tokens && rows.width >= size &&
              std::ssize(heads.sinks) == heads.queries &&
              states.width == (heads.window - 1) * size && (!keys || keys->size == size) &&
              (!batch.selected_group || (keys && keys->group == batch.selected_group)),
          "compressed attention's buffers must match its heads");
  const std::vector<Span> spans = spans_of(batch, tokens, keys ? keys->pages.count : INT32_MAX);
  const std::vector<StatePass> passes = read_passes_of(batch, table, states.count);
  if (batch.selected_group) check_selection(batch);

  const Rows<Half> recent{cpu.intermediate.take<Half>(size_t(tokens) * size), tokens, size};
  const std::vector<float> ones(size, 1.0f);
  const auto turn = [&](float* head, const float* rotation) {
    cpu.kernels.rotate(head + size - turned, rotation, turned / 2, true);
  };
  cpu.each_row(tokens * (heads.queries + 1), size, [&](int task) {
    const int token = task / (heads.queries + 1), head = task % (heads.queries + 1);
    const bool is_row = head == heads.queries;
    float* x = is_row ? rows[token] + rows.width - size : queries[token] + head * size;
    cpu.kernels.rms_norm(x, is_row ? heads.row_norm.data() : ones.data(), heads.eps, size, x);
    turn(x, batch.rotation[token]);
    if (is_row) store_halves(x, size, recent[token]);
  });

  const WindowAndKeys gathering(recent, states, passes, heads.window, keys, batch);
  const KvCache cache{{}, 1, size, size, true};
  attend_spans(cpu, queries, heads.scale, cache, batch, spans, out, heads.sinks, &gathering);

  cpu.each_row(tokens, heads.queries * turned, [&](int token) {
    float back[kMaxHeadSize];
    for (int i = 0; i < turned; ++i) back[i] = batch.rotation[token][i] * (i < turned / 2 ? 1 : -1);
    for (int head = 0; head < heads.queries; ++head) turn(out[token] + head * size, back);
  });
  for (const StatePass& pass : passes) {
    gathering.keep(pass, pass.stop, pass.target);
    if (pass.cut > pass.first) gathering.keep(pass, pass.cut, pass.spare);
  }
}

}  // namespace windlass
