#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "platform/system.h"

namespace platform {
namespace {

constexpr size_t kLargePageBytes = 2 << 20;
constexpr int kReadWrite = PROT_READ | PROT_WRITE;

void unmap(std::byte* data, size_t size) { munmap(data, size); }

// Transparent huge pages back only aligned ranges, so map more than asked and trim both ends.
Region map_aligned(size_t bytes, size_t alignment, int protection) {
  const size_t kept = round_up(bytes, kPageBytes), slack = alignment - kPageBytes;
  void* mapped = mmap(nullptr, kept + slack, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw allocation_error(bytes, errno);
  const auto address = reinterpret_cast<uintptr_t>(mapped);
  const size_t head = round_up(address, alignment) - address;
  std::byte* data = static_cast<std::byte*>(mapped) + head;
  if (head > 0) munmap(mapped, head);
  if (head < slack) munmap(data + kept, slack - head);
  return Region(data, bytes, unmap);
}

Region map_shared(const Handle& file, size_t bytes) {
  Region region = map_aligned(bytes, kLargePageBytes, PROT_NONE);
  if (mmap(region.data(), bytes, kReadWrite, MAP_SHARED | MAP_FIXED, file.value(), 0) ==
      MAP_FAILED) {
    throw allocation_error(bytes, errno);
  }
  return region;
}

void advise(std::span<const std::byte> range, int advice) {
  if (range.empty()) return;
  const auto address = reinterpret_cast<uintptr_t>(range.data());
  const size_t head = address % kPageBytes;
  madvise(reinterpret_cast<void*>(address - head), head + range.size(), advice);
}

}  // namespace

Error allocation_error(size_t bytes, int code) {
  return allocation_error(bytes, code == ENOMEM
                                     ? "the system has too little left. Close other programs, or "
                                       "use a smaller model or context."
                                     : std::generic_category().message(code) + ".");
}

Handle::~Handle() {
  if (*this) close(value_);
}

Memory::Memory(size_t bytes, Pages pages) {
  check_allocation(bytes);
  if (bytes == 0) return;
  const bool large = pages == Pages::kLarge;
  region_ = map_aligned(bytes, large ? kLargePageBytes : kPageBytes, kReadWrite);
  if (large) madvise(data(), bytes, MADV_HUGEPAGE);
}

void avoid_large_pages(std::span<const std::byte> range) { advise(range, MADV_NOHUGEPAGE); }

bool discard(std::span<std::byte> pages) {
  return madvise(pages.data(), pages.size(), MADV_DONTNEED) == 0;
}

SharedRegion create_shared(size_t bytes, Pages pages) {
  Handle file(memfd_create("windlass", MFD_CLOEXEC));
  if (!file || ftruncate(file.value(), bytes) != 0) throw allocation_error(bytes, errno);
  // A memfd of any size is granted, and fails only when touched. A private mapping is checked now.
  map_aligned(bytes, kPageBytes, kReadWrite);
  Region region = map_shared(file, bytes);
  if (pages == Pages::kLarge) madvise(region.data(), bytes, MADV_HUGEPAGE);
  return {std::move(file), std::move(region)};
}

std::optional<SharedRegion> open_shared(uint32_t process, intptr_t handle, size_t bytes) {
  const std::string link = "/proc/" + std::to_string(process) + "/fd/" + std::to_string(handle);
  // The number may since have gone to a pipe or a device, which must not even be opened.
  struct stat status;
  if (stat(link.c_str(), &status) != 0 || !S_ISREG(status.st_mode) ||
      static_cast<size_t>(status.st_size) != bytes) {
    return std::nullopt;
  }
  Handle file(open(link.c_str(), O_RDWR | O_CLOEXEC));
  if (!file) return std::nullopt;
  Region region = map_shared(file, bytes);
  return SharedRegion{std::move(file), std::move(region)};
}

std::filesystem::path without_length_limit(const std::filesystem::path& path) { return path; }

FileMapping::FileMapping(const std::filesystem::path& path) {
  const auto failure = [&](int code) {
    return Error("Cannot read " + path.native() + ": " + std::generic_category().message(code) +
                 ".");
  };
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const Handle file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status;
  if (!file || fstat(file.value(), &status) != 0) throw failure(errno);
  if (!S_ISREG(status.st_mode)) throw Error("Cannot read " + path.native() + ": it is not a file.");
  if (status.st_size == 0) return;
  void* data = mmap(nullptr, status.st_size, PROT_READ, MAP_SHARED, file.value(), 0);
  if (data == MAP_FAILED) throw failure(errno);
  region_ = Region(data, status.st_size, unmap);
}

void FileMapping::prefetch(size_t offset, size_t bytes) const {
  // One call reads no more than the device's read-ahead window, which is 128 KiB by default.
  constexpr size_t kWindow = 128 << 10;
  const auto range = view(offset, bytes);
  for (size_t done = 0; done < bytes; done += kWindow) {
    advise(range.subspan(done, std::min(kWindow, bytes - done)), MADV_WILLNEED);
  }
}

void FileMapping::release(size_t offset, size_t bytes) const {
  advise(view(offset, bytes), MADV_DONTNEED);
}

}  // namespace platform
