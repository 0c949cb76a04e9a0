#include "csrc/ops/selected_rows.h"

#include <functional>

namespace windlass {

void check_selection(const Batch& batch) {
  const int group = batch.selected_group;
  require(group > 0 && batch.selected.count == std::ssize(batch.index) && batch.selected.width > 0,
          "sparse attention needs a selection for each token");
  for (int token = 0; token < batch.selected.count; ++token) {
    const std::span row(batch.selected[token], batch.selected.width);
    const int whole = (batch.index[token] + 1) / group;
    require(whole <= batch.selected.width ||
                (row.front() >= 0 && row.back() < whole &&
                 std::ranges::adjacent_find(row, std::greater_equal()) == row.end()),
            "a selection must name keys that its token sees, in their order");
  }
}

SelectedRows::SelectedRows(const AttentionKernels& kernels, const KvCache& cache,
                           const Batch& batch)
    : kernels_(kernels), cache_(cache), batch_(batch), group_(batch.selected_group) {
  if (!group_) return;
  check_selection(batch);
  require(kPageTokens % group_ == 0 && cache.window == kNoWindow,
          "selected groups must lie within pages, and take no window");
}

int SelectedRows::count(int token) const {
  const int seen = batch_.index[token] + 1, kept = batch_.selected.width;
  return group_ && seen / group_ > kept ? kept * group_ + seen % group_ : 0;
}

void SelectedRows::copy(int token, int head, int first, int count, const KvHead& out) const {
  const KvHead from = cache_.head_for(batch_, token, head);
  for (int place = 0; place < count; place += group_) {
    const int number = (first + place) / group_;
    const int chosen = number < batch_.selected.width ? batch_.selected[token][number]
                                                      : (batch_.index[token] + 1) / group_;
    kernels_.copy_kv(from, chosen * group_, std::min(group_, count - place), out, place);
  }
}

}  // namespace windlass
