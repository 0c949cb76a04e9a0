#include "csrc/paging/pager.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace windlass {
namespace {

using File = platform::UnbufferedFile;
using Lock = std::unique_lock<std::mutex>;

// Large enough for a disk's full speed. A read cannot be called off, so a guess is no larger.
constexpr size_t kPieceBytes = 2 << 20;
// Guesses start only while fewer pieces than this are under way, or wrong ones would delay a step.
// Those of a sweep are seldom wrong, and a piece that is converted leaves the disk idle at times.
constexpr int kShortQueue = 2, kLongQueue = 8;
// Keeps clear of denormal numbers, which are slow.
constexpr float kLeastAverage = 1e-12f;

int parts_of(size_t bytes) { return static_cast<int>((bytes + kPieceBytes - 1) / kPieceBytes); }

const Source& source_of(const PagedLayer& layer, int place, int matrix) {
  return layer.sources[3 * (place - layer.first) + matrix];
}

std::span<std::byte> bytes_of(const PagedLayer& layer, int place, int matrix) {
  std::byte* room = layer.experts[place].slot;
  for (int earlier = 0; earlier < matrix; ++earlier) room += File::room_for(layer.sizes[earlier]);
  return {room + source_of(layer, place, matrix).offset % File::kBlock, layer.sizes[matrix]};
}

// Parts meet on the file's blocks, so that no two write the same memory.
void read_part(const Source& source, const Pager::Piece& piece) {
  const size_t lead = source.offset % File::kBlock, start = piece.part * kPieceBytes;
  const size_t end = piece.part + 1 < piece.parts ? start + kPieceBytes : lead + piece.out.size();
  source.file->read(source.offset - lead + start, end - start, piece.out.data() - lead + start);
}

bool is_here(const PagedLayer& layer, int place) {
  return place < layer.first || layer.experts[place].ready();
}

bool is_swept(const PagedLayer& layer) { return 4 * layer.queue.size() > layer.experts.size(); }

bool has_unstarted(const PagedExpert& expert) {
  return expert.expected && (!expert.slot || expert.unstarted > 0);
}

}  // namespace

std::vector<int> routed_places(const ExpertBank& bank, Rows<const int32_t> ids) {
  std::vector<bool> named(bank.size());
  for (int token = 0; token < ids.count; ++token) {
    for (const int id : std::span(ids[token], ids.width)) {
      if (const int place = bank.place_of(id); place >= 0) named[place] = true;
    }
  }
  std::vector<int> places;
  for (int place = 0; place < bank.size(); ++place) {
    if (named[place]) places.push_back(place);
  }
  return places;
}

PagedLayer& Pager::add_layer(ExpertBank& bank, int first, std::array<size_t, 3> sizes,
                             std::vector<Source> sources, std::span<std::byte> memory) {
  require(first >= 0 && first < bank.size() && std::ssize(sources) == 3 * (bank.size() - first),
          "each paged expert needs three sources");
  size_t slot_bytes = 0;
  for (const size_t size : sizes) slot_bytes += File::room_for(size);
  require(std::ssize(memory) / int64_t(slot_bytes) >=
                  std::min(Shelf::kLeastSlots, bank.size() - first) &&
              reinterpret_cast<uintptr_t>(memory.data()) % File::kBlock == 0,
          "a paged layer needs aligned memory for four experts");
  const Lock lock(mutex_);
  Shelf& shelf = shelves_.try_emplace(sizes, slot_bytes).first->second;
  shelf.add(memory);
  const int number = static_cast<int>(layers_.size());
  layers_.push_back({*this, bank, number, first, sizes, std::move(sources), shelf,
                     std::vector(bank.size(), PagedExpert{number})});
  return *(bank.paged = &layers_.back());
}

// Naming experts

void Pager::note_routing(PagedLayer& layer, Rows<const int32_t> ids) {
  const std::vector<int> places = routed_places(layer.bank, ids);
  const float fast = std::pow(policy_.fast_fade, ids.count);
  const float slow = std::pow(policy_.slow_fade, ids.count);
  const Lock lock(mutex_);
  for (PagedExpert& expert : layer.experts) {
    expert.fast = std::max(expert.fast * fast, kLeastAverage);
    expert.slow = std::max(expert.slow * slow, kLeastAverage);
  }
  for (const int place : places) layer.experts[place].in_vram = false;
  add_uses(layer, ids, 1, 0);
  make_wanted(layer, places);
}

void Pager::note_near_misses(PagedLayer& layer, Rows<const int32_t> ids) {
  const Lock lock(mutex_);
  add_uses(layer, ids, policy_.near_miss, policy_.near_miss / (ids.width + 1));
}

void Pager::add_uses(PagedLayer& layer, Rows<const int32_t> ids, float most, float step) {
  // From the last token back. The floor leaves a long prompt's early tokens a say.
  constexpr float kLeastGain = 1e-7f;
  float fast = 1 - policy_.fast_fade, slow = 1 - policy_.slow_fade;
  for (int token = ids.count - 1; token >= 0; --token) {
    for (int column = 0; column < ids.width; ++column) {
      if (const int place = layer.bank.place_of(ids[token][column]); place >= 0) {
        const float credit = most - (column + 1) * step;
        layer.experts[place].fast += fast * credit;
        layer.experts[place].slow += slow * credit;
      }
    }
    fast = std::max(fast * policy_.fast_fade, kLeastGain);
    slow = std::max(slow * policy_.slow_fade, kLeastGain);
  }
  for (PagedExpert& expert : layer.experts) {
    expert.worth = policy_.fast_share * expert.fast + (1 - policy_.fast_share) * expert.slow;
  }
}

void Pager::set_worth(PagedLayer& layer, std::span<const float> by_id) {
  const Lock lock(mutex_);
  for (int id = 0; id < std::ssize(by_id); ++id) {
    if (const int place = layer.bank.place_of(id); place >= 0) {
      PagedExpert& expert = layer.experts[place];
      expert.in_vram = by_id[id] < 0;
      expert.worth = expert.fast = expert.slow = std::max(by_id[id], 0.0f);
    }
  }
}

void Pager::want(PagedLayer& layer, std::span<const int> places) {
  const Lock lock(mutex_);
  make_wanted(layer, places);
}

void Pager::guess(PagedLayer& layer, std::span<const int> places) {
  const Lock lock(mutex_);
  std::vector<int> likely(places.begin(), places.end());
  std::erase_if(likely, [&](int place) { return layer.experts[place].in_vram; });
  if (wanted_ == &layer) wanted_ = nullptr;
  if (std::ranges::find(guessed_, &layer) == guessed_.end()) guessed_.push_back(&layer);
  expect(layer, likely);
}

void Pager::make_wanted(PagedLayer& layer, std::span<const int> places) {
  if (wanted_ && wanted_ != &layer) expect(*wanted_, {});
  std::erase(guessed_, &layer);
  wanted_ = &layer;
  expect(layer, places);
}

void Pager::expect(PagedLayer& layer, std::span<const int> places) {
  std::vector<int> queue(places.begin(), places.end());
  std::erase_if(queue, [&](int place) { return place < layer.first; });
  for (const int place : layer.queue) layer.experts[place].expected = false;
  for (const int place : queue) layer.experts[place].expected = true;
  for (const int place : std::exchange(layer.queue, std::move(queue))) {
    if (!layer.experts[place].expected) layer.shelf.set_fresh(layer.experts[place], false);
  }
  wake_a_reader();
}

// Taking them

std::vector<int> Pager::take(PagedLayer& layer, std::vector<int>& places, bool in_order) {
  Lock lock(mutex_);
  const auto here = [&](int place) { return is_here(layer, place); };
  const auto expected = [&](int place) { return layer.experts[place].expected; };
  const auto named = [&](int place) { return place < layer.first || expected(place); };
  if (wanted_ != &layer || !std::ranges::all_of(places, named)) {
    std::vector<int> queue = places;
    for (const int place : layer.queue) {
      if (expected(place) && !std::ranges::count(places, place)) queue.push_back(place);
    }
    make_wanted(layer, queue);
  }
  const auto over = [&] {
    if (closed_ || !error_.empty() || places.empty()) return true;
    return in_order ? here(places[0]) : std::ranges::any_of(places, here);
  };
  if (!over()) {
    awaited_ = places[0];
    wake_a_reader();
    arrival_.wait(lock, over);
    awaited_ = -1;
  }
  require(!closed_, "the pager is closed");
  if (!error_.empty()) throw platform::Error(error_);

  const auto end = in_order ? std::ranges::find_if_not(places, here)
                            : std::stable_partition(places.begin(), places.end(), here);
  const std::vector<int> taken(places.begin(), end);
  places.erase(places.begin(), end);
  for (const int place : taken) {
    if (place < layer.first) continue;
    PagedExpert& expert = layer.experts[place];
    expert.held = true;
    expert.expected = false;
    layer.shelf.set_fresh(expert, false);
    point_bank(layer, place);
  }
  return taken;
}

void Pager::point_bank(PagedLayer& layer, int place) {
  Expert& expert = layer.bank[place];
  for (int i = 0; Matrix* matrix : {&expert.gate, &expert.up, &expert.down}) {
    matrix->data = reinterpret_cast<const uint8_t*>(bytes_of(layer, place, i++).data());
  }
}

void Pager::release(PagedLayer& layer, std::span<const int> places) {
  const Lock lock(mutex_);
  for (const int place : places) layer.experts[place].held = false;
  wake_a_reader();
}

// Memory

void Pager::limit(size_t bytes) {
  const Lock lock(mutex_);
  size_t capacity = 0;
  for (const auto& [sizes, shelf] : shelves_) capacity += shelf.capacity();
  for (auto& [sizes, shelf] : shelves_) shelf.limit(std::min(1.0, double(bytes) / capacity));
}

size_t Pager::bytes_in_use() const {
  const Lock lock(mutex_);
  size_t bytes = 0;
  for (const auto& [sizes, shelf] : shelves_) bytes += shelf.bytes_in_use();
  return bytes;
}

uint64_t Pager::bytes_read() const {
  const Lock lock(mutex_);
  return bytes_read_;
}

// Reading

// A reader that finds a piece wakes the next. A step that needs none wakes nobody.
void Pager::wake_a_reader() {
  const auto has_work = [](const PagedLayer* layer) {
    return layer && std::ranges::any_of(layer->queue, [&](int place) {
             return has_unstarted(layer->experts[place]);
           });
  };
  const auto has_guess = [&](PagedLayer* layer) {
    return may_guess_for(*layer) && has_work(layer);
  };
  if (has_work(wanted_) || std::ranges::any_of(guessed_, has_guess)) work_.notify_one();
}

bool Pager::may_guess_for(const PagedLayer& layer) const {
  return reading_ < (is_swept(layer) || !layer.sources[0].file ? kLongQueue : kShortQueue);
}

std::optional<Pager::Piece> Pager::start_next() {
  const auto start_expected = [&](PagedLayer& layer) -> std::optional<Piece> {
    for (const int place : layer.queue) {
      PagedExpert& expert = layer.experts[place];
      const bool urgent = &layer == wanted_ && place == awaited_;
      if (!has_unstarted(expert) || !(urgent || expert.fresh || layer.shelf.may_read_ahead())) {
        continue;
      }
      if (auto piece = start(layer, place, urgent)) {
        layer.shelf.set_fresh(expert, true);
        return piece;
      }
    }
    return std::nullopt;
  };
  if (!error_.empty()) return std::nullopt;
  if (auto piece = wanted_ ? start_expected(*wanted_) : std::nullopt) return piece;
  for (PagedLayer* layer : guessed_) {
    if (auto piece = may_guess_for(*layer) ? start_expected(*layer) : std::nullopt) return piece;
  }
  return std::nullopt;
}

std::optional<Pager::Piece> Pager::start(PagedLayer& layer, int place, bool urgent) {
  PagedExpert& expert = layer.experts[place];
  const auto& sizes = layer.sizes;
  const int pieces = parts_of(sizes[0]) + parts_of(sizes[1]) + parts_of(sizes[2]);
  if (!expert.slot) {
    const int sweep_at = wanted_ && is_swept(*wanted_) ? wanted_->number : -1;
    const Eviction eviction{urgent, sweep_at, static_cast<int>(layer.experts.size())};
    if (!layer.shelf.give_slot(expert, eviction)) return std::nullopt;
    expert.unstarted = expert.unfinished = pieces;
  }
  int matrix = 0, part = pieces - expert.unstarted--;
  while (part >= parts_of(sizes[matrix])) part -= parts_of(sizes[matrix++]);
  ++reading_;
  return Piece{
      &layer, place, matrix, part, parts_of(sizes[matrix]), bytes_of(layer, place, matrix)};
}

std::optional<Pager::Piece> Pager::read() {
  while (true) {
    std::optional<Piece> piece;
    {
      Lock lock(mutex_);
      work_.wait(lock, [&] { return closed_ || (piece = start_next()); });
      if (!piece) return std::nullopt;
      wake_a_reader();
    }
    const Source& source = source_of(*piece->layer, piece->place, piece->matrix);
    if (!source.file) return piece;
    std::string error;
    try {
      read_part(source, *piece);
    } catch (const platform::Error& failure) {
      error = failure.what();
    }
    finish(*piece, error);
  }
}

void Pager::finish(const Piece& piece, const std::string& error) {
  const Lock lock(mutex_);
  --reading_;
  const size_t start = piece.part * kPieceBytes;
  bytes_read_ += std::min(kPieceBytes, piece.out.size() - start);
  if (error_.empty()) error_ = error;
  const bool whole = --piece.layer->experts[piece.place].unfinished == 0;
  if (whole || !error.empty()) arrival_.notify_all();
}

void Pager::close() {
  const Lock lock(mutex_);
  closed_ = true;
  work_.notify_all();
  arrival_.notify_all();
}

}  // namespace windlass
