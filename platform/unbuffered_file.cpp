#include "platform/unbuffered_file.h"

#include "platform/system.h"

namespace platform {

void UnbufferedFile::read(uint64_t offset, size_t bytes, std::byte* room) const {
  const size_t lead = offset % kBlock, needed = lead + bytes;
  size_t done = 0;
  while (done < needed && done % kBlock == 0) {
    const size_t count =
        read_some(offset - lead + done, round_up(needed, kBlock) - done, room + done);
    if (count == 0) break;
    done += count;
  }
  if (done < needed) throw failure("it has shrunk since it was opened.");
  // Otherwise another model's weights would pass for this one's.
  if (stamp() != opened_) throw failure("it has changed since it was opened.");
}

Error UnbufferedFile::failure(const std::string& reason) const {
  return Error("Cannot read " + name_ + ": " + reason +
               " Check the file and its disk, and start again.");
}

}  // namespace platform
