// Everything that Windlass needs from the operating system. linux/ and windows/ implement it.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

namespace platform {

// A refusal by the operating system. The message is UTF-8 and meant for the user.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Memory

// Large pages are a wish: where the system has none to give, the pages are normal ones.
enum class Pages { kNormal, kLarge };

// Owns a range of addresses together with the one call that may free it.
class Region {
 public:
  using Free = void (*)(std::byte* data, size_t size);

  Region() = default;
  Region(void* data, size_t size, Free free)
      : data_(static_cast<std::byte*>(data), Deleter{size, free}) {}

  std::byte* data() const { return data_.get(); }
  size_t size() const { return data_ ? data_.get_deleter().size : 0; }

 private:
  struct Deleter {
    size_t size;
    Free free;
    void operator()(std::byte* data) const { free(data, size); }
  };
  std::unique_ptr<std::byte, Deleter> data_{nullptr, Deleter{0, nullptr}};
};

// Zeroed and page-aligned.
class Memory {
 public:
  Memory() = default;
  explicit Memory(size_t bytes, Pages pages = Pages::kNormal);

  std::byte* data() const { return region_.data(); }
  size_t size() const { return region_.size(); }

 private:
  Region region_;
};

// Keeps the system from giving normal pages of a range a large one later, which would lie on one
// NUMA node. A normal page goes to the node of the thread that first writes to it.
void avoid_large_pages(std::span<const std::byte> range);

// Gives back the RAM of whole pages of a Memory, which then hold anything. False if the system
// cannot, as with large pages on Windows.
bool discard(std::span<std::byte> pages);

// Owns a file descriptor or a Win32 handle.
class Handle {
 public:
  static constexpr intptr_t kNone = -1;

  Handle() = default;
  explicit Handle(intptr_t value) : value_(value) {}
  Handle(Handle&& other) noexcept : value_(std::exchange(other.value_, kNone)) {}
  Handle& operator=(Handle other) noexcept {
    std::swap(value_, other.value_);
    return *this;
  }
  ~Handle();

  intptr_t value() const { return value_; }
  explicit operator bool() const { return value_ != kNone; }

 private:
  intptr_t value_ = kNone;
};

// Zeroed, page-aligned memory that other processes can open. It has no name, so it goes with the
// last process that has it open, however that process ends.
class SharedMemory {
 public:
  // Any process of the same user can open a ticket while the object that issued it lives.
  struct Ticket {
    uint32_t process;
    intptr_t handle;
    size_t bytes;
    uint64_t identity;  // Tells this memory from a later owner of the same handle.
  };

  explicit SharedMemory(size_t bytes, Pages pages = Pages::kNormal);
  explicit SharedMemory(const Ticket& ticket);
  SharedMemory(SharedMemory&&) noexcept;
  SharedMemory& operator=(SharedMemory&&) noexcept;
  ~SharedMemory();

  std::byte* data() const { return region_.data(); }
  size_t size() const { return region_.data() ? bytes_ : 0; }
  Ticket ticket() const;

  // Spins for `spin`, then sleeps. False if the word still holds `value` after `timeout`.
  bool wait_while_equal(const std::atomic<uint64_t>& word, uint64_t value,
                        std::chrono::nanoseconds spin, std::chrono::nanoseconds timeout) const;
  // Call after changing a word. It reaches every process, and is no system call if none sleeps.
  void wake_all() const;

 private:
  struct Control;
  class Sleepers;
  Control& control() const;

  size_t bytes_;
  Handle handle_;
  Region region_;
  std::unique_ptr<Sleepers> sleepers_;
};

// A spelling under which a path, and the files in it if it is a folder, can be opened whatever its
// length. Only long paths on Windows change.
std::filesystem::path without_length_limit(const std::filesystem::path& path);

// Makes a folder, or takes one of this user's, and closes it and all within to other users.
void make_private_folder(const std::filesystem::path& path);

// A whole file, read-only, so that it counts against no commit limit and may exceed RAM.
// Ranges outside the file throw std::out_of_range.
class FileMapping {
 public:
  explicit FileMapping(const std::filesystem::path& path);

  size_t size() const { return region_.size(); }
  std::span<const std::byte> view(size_t offset, size_t bytes) const;
  // Asks the system to read the range ahead of its use.
  void prefetch(size_t offset, size_t bytes) const;
  // Drops the range's pages from this process. They are read again if touched.
  void release(size_t offset, size_t bytes) const;

 private:
  Region region_;
};

// Waiting within one process

// May return spuriously.
void sleep_while_equal(const std::atomic<uint32_t>& word, uint32_t value);
void wake_all(std::atomic<uint32_t>& word);

// Processors

// Each is true only if the operating system supports it too.
struct CpuFeatures {
  bool avx2;  // With FMA and F16C.
  bool avx_vnni;
  bool avx512_vnni;  // With F, BW, VL and DQ.
  bool avx512_bf16;  // With those, VBMI and BITALG.
  bool amx;          // Tiles, int8 and bf16. Using them takes request_amx() first.
};
CpuFeatures cpu_features();
// Obtains this process's permission to use AMX, and says whether it may.
bool request_amx();

struct LogicalProcessor {
  int id;    // On Windows, 64 * group + number in the group.
  int core;  // The lowest id among the SMT siblings.
  int numa_node;
  int efficiency_class;  // Higher is faster: E cores are 0 and P cores 1. All 0 if cores are alike.
};
// The processors that this process may use, by rising id. Pinning threads does not change it.
std::vector<LogicalProcessor> topology();

// False for a processor that is not in topology().
bool pin_current_thread(int processor);
// Lets the thread run on the processors of topology() again; on Windows, those of its group.
void unpin_current_thread();
// For a thread that mostly sleeps: when it wakes, it gets a core at once though all are busy.
void favour_current_thread();
// Keeps Windows from slowing a process that is in the background and moving it to E cores.
void opt_out_of_power_throttling();

// Each is empty where no such limit applies.
struct Limits {
  std::optional<double> cpu_quota;  // A container's or job's, in processors.
  std::optional<uint64_t> memory_limit;
  std::optional<uint64_t> memory_used;  // Of memory_limit, less file pages that can be dropped.
  std::optional<uint64_t> commit_limit;
  std::optional<uint64_t> commit_available;
};
Limits limits();

// Child processes

// For CreateProcess: a process group of its own and no window. Zero on Linux, where the child is
// to start in a new session instead.
uint32_t child_creation_flags();

// The parent's hold on a child and on whatever that child starts.
class ChildGuard {
 public:
  explicit ChildGuard(uint32_t process);
  ChildGuard(const ChildGuard&) = delete;
  ChildGuard& operator=(const ChildGuard&) = delete;
  ~ChildGuard() { end(); }

  // Kills them all. Later calls do nothing.
  void end();

 private:
  struct Group;
  std::shared_ptr<Group> group_;
};

// The child's half: from now on it ends at once when its parent does, whatever its threads are
// doing, and a crash opens no dialog. `pipe` is a file descriptor whose other end the parent holds.
void end_with_parent(int pipe);

}  // namespace platform
