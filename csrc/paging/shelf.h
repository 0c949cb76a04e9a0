// Slots of one size in RAM, and the choice of who loses one.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace windlass {

struct PagedExpert {
  int layer;
  std::byte* slot = nullptr;
  int unstarted = 0, unfinished = 0;  // of its pieces
  float fast = 0, slow = 0, worth = 0;
  bool in_vram = false;
  bool expected = false;
  bool fresh = false;  // It was read for a use that is still to come, so it must not go.
  bool held = false;

  bool ready() const { return slot && unfinished == 0; }
};

// Whose slot may be taken.
struct Eviction {
  bool even_expected = false;
  // A step that needs much of every layer has come to this one. It would read again what later
  // layers lost, so they are spared once the others offer `enough` experts to choose from.
  int sweep_at = -1, enough = 1;
};

class Shelf {
 public:
  // With fewer, reading ahead could leave no room for what a step waits for.
  static constexpr int kLeastSlots = 4;

  explicit Shelf(size_t slot_bytes) : slot_bytes_(slot_bytes) {}

  void add(std::span<std::byte> memory);
  bool give_slot(PagedExpert&, Eviction);
  void set_fresh(PagedExpert&, bool fresh);
  // Reading ahead may take a quarter of the slots.
  bool may_read_ahead() const { return 4 * fresh_ < allowed_; }
  // Lets this share of the slots be used, and gives the others' memory back to the system.
  void limit(double share);

  size_t bytes_in_use() const { return holders_.size() * slot_bytes_; }
  size_t capacity() const { return (holders_.size() + empty_.size()) * slot_bytes_; }

 private:
  using Holders = std::vector<PagedExpert*>;
  Holders::iterator victim(Eviction);

  size_t slot_bytes_;
  Holders holders_;
  std::vector<std::byte*> empty_;
  int allowed_ = 0, fresh_ = 0;
};

}  // namespace windlass
