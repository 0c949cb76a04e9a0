#include "platform/unbuffered_file.h"

#include <algorithm>

#include "platform/windows/win32.h"

namespace platform {

UnbufferedFile::UnbufferedFile(const std::filesystem::path& path) : name_(to_utf8(path.native())) {
  // Unless a handle is overlapped, Windows lets one thread at a time read through it.
  constexpr DWORD kFlags =
      FILE_FLAG_NO_BUFFERING | FILE_FLAG_OVERLAPPED | FILE_FLAG_BACKUP_SEMANTICS;
  const std::filesystem::path unlimited = without_length_limit(path);
  handle_ = own(CreateFileW(unlimited.c_str(), GENERIC_READ,
                            FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE, nullptr,
                            OPEN_EXISTING, kFlags, nullptr));
  if (!handle_) throw failure(error_text(GetLastError()));
  opened_ = stamp();
}

UnbufferedFile::Stamp UnbufferedFile::stamp() const {
  BY_HANDLE_FILE_INFORMATION about;
  if (!GetFileInformationByHandle(raw(handle_), &about)) throw failure(error_text(GetLastError()));
  if (about.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY) throw failure("it is not a file.");
  const FILETIME written = about.ftLastWriteTime;
  return {uint64_t{about.nFileSizeHigh} << 32 | about.nFileSizeLow,
          uint64_t{written.dwHighDateTime} << 32 | written.dwLowDateTime};
}

size_t UnbufferedFile::read_some(uint64_t offset, size_t bytes, std::byte* out) const {
  // The file's own handle would be signalled by any thread's read.
  const Handle finished = own(CreateEventW(nullptr, TRUE, FALSE, nullptr));
  if (!finished) throw failure(error_text(GetLastError()));
  OVERLAPPED request{};
  request.Offset = static_cast<DWORD>(offset);
  request.OffsetHigh = static_cast<DWORD>(offset >> 32);
  request.hEvent = raw(finished);
  DWORD count = static_cast<DWORD>(std::min<size_t>(bytes, 1 << 30));
  const bool issued =
      ReadFile(raw(handle_), out, count, nullptr, &request) || GetLastError() == ERROR_IO_PENDING;
  if (issued && GetOverlappedResult(raw(handle_), &request, &count, TRUE)) return count;
  const DWORD code = GetLastError();
  if (code == ERROR_HANDLE_EOF) return 0;
  throw failure(error_text(code));
}

}  // namespace platform
