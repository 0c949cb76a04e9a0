#include "csrc/paging/shelf.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "platform/platform.h"

namespace windlass {

void Shelf::add(std::span<std::byte> memory) {
  for (size_t slot = memory.size() / slot_bytes_; slot-- > 0; ++allowed_) {
    empty_.push_back(memory.data() + slot * slot_bytes_);
  }
}

Shelf::Holders::iterator Shelf::victim(Eviction eviction) {
  const auto rank = [](const PagedExpert* expert) {
    return std::tuple(expert->expected, expert->ready(), !expert->in_vram, expert->worth);
  };
  auto worst = holders_.end(), worst_passed = holders_.end();
  int passed = 0;
  for (auto at = holders_.begin(); at != holders_.end(); ++at) {
    const PagedExpert& expert = **at;
    const bool arriving = expert.unfinished > expert.unstarted;
    if (expert.held || expert.fresh || arriving) continue;
    if (expert.expected && !eviction.even_expected) continue;
    if (worst == holders_.end() || rank(*at) < rank(*worst)) worst = at;
    if (expert.layer > eviction.sweep_at || expert.expected) continue;
    if (passed++ == 0 || rank(*at) < rank(*worst_passed)) worst_passed = at;
  }
  const bool spared = passed >= eviction.enough && (*worst)->ready() && !(*worst)->in_vram;
  return spared ? worst_passed : worst;
}

bool Shelf::give_slot(PagedExpert& expert, Eviction eviction) {
  if (std::ssize(holders_) < allowed_) {
    expert.slot = empty_.back();
    empty_.pop_back();
    holders_.push_back(&expert);
    return true;
  }
  const auto loser = victim(eviction);
  if (loser == holders_.end()) return false;
  expert.slot = std::exchange((*loser)->slot, nullptr);
  *loser = &expert;
  return true;
}

void Shelf::set_fresh(PagedExpert& expert, bool fresh) {
  fresh_ += fresh - std::exchange(expert.fresh, fresh);
}

void Shelf::limit(double share) {
  const int slots = static_cast<int>(holders_.size() + empty_.size());
  allowed_ = std::min(slots, std::max(static_cast<int>(share * slots), kLeastSlots + fresh_));
  while (std::ssize(holders_) > allowed_) {
    const auto loser = victim({});
    if (loser == holders_.end() || !platform::discard({(*loser)->slot, slot_bytes_})) break;
    empty_.push_back(std::exchange((*loser)->slot, nullptr));
    holders_.erase(loser);
  }
}

}  // namespace windlass
