// The cached rows that a token attends to, where an indexer has chosen among them.
#pragma once

#include "csrc/ops/attend_spans.h"

namespace windlass {

// Groups of tokens that Batch::selected names, and then the unfinished group.
class SelectedRows final : public Gathering {
 public:
  // Throws unless the batch's selection is in order, and lies within what each token sees.
  SelectedRows(const AttentionKernels&, const KvCache&, const Batch&);

  int count(int token) const override;
  void copy(int token, int head, int first, int count, const KvHead& out) const override;

 private:
  const AttentionKernels& kernels_;
  const KvCache& cache_;
  const Batch& batch_;
  int group_;
};

// The same check, for a selection among keys that each stand for a group.
void check_selection(const Batch&);

}  // namespace windlass
