// The small tables that describe an op's tasks. They lie together, so that an op allocates nothing
// and other threads fetch them all at once, instead of missing one cache line after another.
#pragma once

#include <functional>
#include <memory_resource>
#include <vector>

#include "csrc/pool.h"

namespace windlass {

template <class T>
using Table = std::pmr::vector<T>;

class Notes : public std::pmr::memory_resource {
 public:
  Bytes bytes() const { return {memory_, used_}; }

 private:
  void* do_allocate(size_t bytes, size_t) override {
    if (bytes >= sizeof memory_ - used_) return operator new(bytes);
    void* taken = memory_ + used_;
    used_ += (bytes + kAlignment - 1) / kAlignment * kAlignment;
    ++tables_;
    return taken;
  }

  void do_deallocate(void* table, size_t, size_t) override {
    const std::less<const void*> before;
    if (before(table, memory_) || !before(table, std::end(memory_))) return operator delete(table);
    if (--tables_ == 0) used_ = 0;
  }

  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  static constexpr size_t kAlignment = alignof(std::max_align_t);
  alignas(64) uint8_t memory_[8192];
  size_t used_ = 0;
  int tables_ = 0;
};

}  // namespace windlass
