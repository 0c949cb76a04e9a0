#include "platform/unbuffered_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace platform {
namespace {

std::string last_error() { return std::generic_category().message(errno) + "."; }

// Some file systems take the flag and then refuse the reads.
bool go_direct(int file) {
  alignas(UnbufferedFile::kBlock) std::byte block[UnbufferedFile::kBlock];
  return fcntl(file, F_SETFL, O_DIRECT) == 0 && pread(file, block, sizeof block, 0) >= 0;
}

}  // namespace

UnbufferedFile::UnbufferedFile(const std::filesystem::path& path)
    // Without O_NONBLOCK, opening a named pipe would wait for a writer.
    : name_(path.native()), handle_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (!handle_) throw failure(last_error());
  opened_ = stamp();
  cached_ = !go_direct(handle_.value());
  if (cached_) {
    fcntl(handle_.value(), F_SETFL, 0);
    posix_fadvise(handle_.value(), 0, 0, POSIX_FADV_RANDOM);
  }
}

UnbufferedFile::Stamp UnbufferedFile::stamp() const {
  struct stat status;
  if (fstat(handle_.value(), &status) != 0) throw failure(last_error());
  if (!S_ISREG(status.st_mode)) throw failure("it is not a file.");
  const uint64_t seconds = status.st_mtim.tv_sec;
  return {static_cast<uint64_t>(status.st_size), seconds * std::nano::den + status.st_mtim.tv_nsec};
}

size_t UnbufferedFile::read_some(uint64_t offset, size_t bytes, std::byte* out) const {
  ssize_t count;
  while ((count = pread(handle_.value(), out, bytes, offset)) < 0) {
    if (errno != EINTR) throw failure(last_error());
  }
  if (cached_) posix_fadvise(handle_.value(), offset, bytes, POSIX_FADV_DONTNEED);
  return count;
}

}  // namespace platform
