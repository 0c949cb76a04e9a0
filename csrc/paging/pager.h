// Keeps in RAM those experts that are worth it, and reads the others from disk when they are named.
#pragma once

#include <array>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "csrc/ops/ops.h"
#include "csrc/paging/shelf.h"
#include "platform/unbuffered_file.h"

namespace windlass {

class Pager;

// Where a matrix lies. With no file, it is converted by whoever runs a reader.
struct Source {
  std::shared_ptr<const platform::UnbufferedFile> file;
  uint64_t offset;
};

// All that changes here is the pager's, and guarded by its lock.
struct PagedLayer {
  Pager& pager;
  ExpertBank& bank;
  const int number;
  const int first;  // The bank's places before this one are always in RAM.
  const std::array<size_t, 3> sizes;
  const std::vector<Source> sources;  // three for each place from `first` on
  Shelf& shelf;
  std::vector<PagedExpert> experts;  // by place
  std::vector<int> queue{};          // the places that are expected, in the order of their use
};

// An expert's worth blends two averages of its use. Each keeps its fade of itself a token.
struct Policy {
  float fast_fade, slow_fade, fast_share;
  float near_miss;  // the most that one counts, as a share of a use
};

// Experts are named by their places in a layer's bank. One thread at a time takes them.
class Pager {
 public:
  // One of the equal parts in which a matrix is read. `out` is the whole matrix.
  struct Piece {
    PagedLayer* layer;
    int place, matrix, part, parts;
    std::span<std::byte> out;
  };

  explicit Pager(Policy policy) : policy_(policy) {}

  // The memory is cut into slots, which all layers with matrices of these sizes share. It and the
  // bank must outlive the pager's use.
  PagedLayer& add_layer(ExpertBank&, int first, std::array<size_t, 3> sizes, std::vector<Source>,
                        std::span<std::byte> memory);

  // Ages the layer's averages by a step, and wants the experts that it chose.
  void note_routing(PagedLayer&, Rows<const int32_t> ids);
  // After that: the runners-up, best first. They count as a part of a use, the less the later.
  void note_near_misses(PagedLayer&, Rows<const int32_t> ids);
  // Replaces the averages. Below zero means in VRAM: it is evicted first, and never guessed at.
  void set_worth(PagedLayer&, std::span<const float> by_id);
  // These will be taken, in this order. Whatever else was wanted or guessed for the layer is not.
  void want(PagedLayer&, std::span<const int> places);
  // These may be wanted soon. They are read while the disk has nothing better to do.
  void guess(PagedLayer&, std::span<const int> places);

  // Waits for some of the places, `in_order` for the first ones, and moves those out of the list.
  // The bank then points at them until they are released. Throws if any read has failed.
  std::vector<int> take(PagedLayer&, std::vector<int>& places, bool in_order);
  void release(PagedLayer&, std::span<const int> places);

  // Gives back memory, or allows more, so that the slots in use have at most about these bytes.
  void limit(size_t bytes);
  size_t bytes_in_use() const;
  uint64_t bytes_read() const;

  // A reader thread's work. It returns a piece to convert and `finish`, or nothing once closed.
  std::optional<Piece> read();
  void finish(const Piece&, const std::string& error);
  void close();

 private:
  // A use is worth `most`, less a step for each column up to its own.
  void add_uses(PagedLayer&, Rows<const int32_t> ids, float most, float step);
  void expect(PagedLayer&, std::span<const int> places);
  void make_wanted(PagedLayer&, std::span<const int> places);
  void point_bank(PagedLayer&, int place);
  std::optional<Piece> start_next();
  std::optional<Piece> start(PagedLayer&, int place, bool urgent);
  bool may_guess_for(const PagedLayer&) const;
  void wake_a_reader();

  const Policy policy_;
  mutable std::mutex mutex_;
  std::condition_variable work_, arrival_;
  std::deque<PagedLayer> layers_;
  std::map<std::array<size_t, 3>, Shelf> shelves_;
  PagedLayer* wanted_ = nullptr;
  std::vector<PagedLayer*> guessed_;  // the nearest first
  int awaited_ = -1;                  // the place in `wanted_` that holds up a step
  int reading_ = 0;                   // pieces
  bool closed_ = false;
  std::string error_;
  uint64_t bytes_read_ = 0;
};

// As mix_experts and to the same bits, whether or not the bank is paged.
void mix_any_experts(Processor&, Input x, const ExpertBank&, Rows<const int32_t> experts,
                     Input weights, float scale, Output);

// The bank's places that a routing names, rising.
std::vector<int> routed_places(const ExpertBank&, Rows<const int32_t> ids);

}  // namespace windlass
