// Reading past the system's file cache, which would hold a second copy and push out other memory.
#pragma once

#include <string>

#include "platform/platform.h"

namespace platform {

// Any number of threads may read at once.
class UnbufferedFile {
 public:
  static constexpr size_t kBlock = 4096;

  // What `read` may overwrite for so many bytes, wherever they start.
  static constexpr size_t room_for(size_t bytes) {
    return (bytes + 2 * kBlock - 1) / kBlock * kBlock;
  }

  explicit UnbufferedFile(const std::filesystem::path& path);

  // Reads the whole blocks that cover a range to `room`, which starts on a block. The range then
  // lies at offset % kBlock. Throws Error if that fails, or the file has changed since it opened.
  void read(uint64_t offset, size_t bytes, std::byte* room) const;

 private:
  struct Stamp {
    uint64_t size, written;
    bool operator==(const Stamp&) const = default;
  };

  // These two are each system's own, as is the constructor.
  Stamp stamp() const;
  // Zero at the file's end.
  size_t read_some(uint64_t offset, size_t bytes, std::byte* out) const;
  Error failure(const std::string& reason) const;

  std::string name_;
  Handle handle_;
  Stamp opened_{};
  bool cached_ = false;  // The file system offers nothing else, so what was read is dropped again.
};

}  // namespace platform
