#include "platform/system.h"
#include "platform/windows/win32.h"

namespace platform {
namespace {

void free_pages(std::byte* data, size_t) { VirtualFree(data, 0, MEM_RELEASE); }
void unmap(std::byte* data, size_t) { UnmapViewOfFile(data); }

// An account that holds "Lock pages in memory" still has to switch it on.
bool enable_lock_privilege() {
  HANDLE opened;
  if (!OpenProcessToken(GetCurrentProcess(), TOKEN_ADJUST_PRIVILEGES, &opened)) return false;
  const Handle token = own(opened);
  TOKEN_PRIVILEGES wanted{1, {{{}, SE_PRIVILEGE_ENABLED}}};
  // Adjusting "succeeds" without the privilege too. Only the last error tells.
  return LookupPrivilegeValueW(nullptr, L"SeLockMemoryPrivilege", &wanted.Privileges[0].Luid) &&
         AdjustTokenPrivileges(raw(token), FALSE, &wanted, 0, nullptr, nullptr) &&
         GetLastError() == ERROR_SUCCESS;
}

// `bytes` in whole large pages, or zero if there is no point in asking for them.
size_t in_large_pages(size_t bytes, Pages pages) {
  if (pages != Pages::kLarge) return 0;
  static const size_t page = enable_lock_privilege() ? GetLargePageMinimum() : 0;
  return page ? round_up(bytes, page) : 0;
}

std::optional<SharedRegion> map_section(Handle section, size_t bytes, DWORD flags) {
  if (!section) return std::nullopt;
  // The whole section, since a view of large pages must be a multiple of them.
  void* data = MapViewOfFile(raw(section), FILE_MAP_WRITE | flags, 0, 0, 0);
  if (!data) return std::nullopt;
  return SharedRegion{std::move(section), Region(data, bytes, unmap)};
}

Handle create_section(uint64_t bytes, DWORD flags) {
  return own(CreateFileMappingW(INVALID_HANDLE_VALUE, nullptr, PAGE_READWRITE | SEC_COMMIT | flags,
                                bytes >> 32, static_cast<DWORD>(bytes), nullptr));
}

}  // namespace

Error allocation_error(size_t bytes, int code) {
  const bool exhausted = code == ERROR_COMMITMENT_LIMIT || code == ERROR_NOT_ENOUGH_MEMORY ||
                         code == ERROR_OUTOFMEMORY;
  if (!exhausted) return allocation_error(bytes, error_text(code));
  return allocation_error(bytes, "RAM and the page file together have too little left (error " +
                                     std::to_string(code) +
                                     "). Enlarge the page file (run SystemPropertiesPerformance, "
                                     "then Advanced, Virtual memory), close other programs, or use "
                                     "a smaller model or context.");
}

Memory::Memory(size_t bytes, Pages pages) {
  check_allocation(bytes);
  if (bytes == 0) return;
  constexpr DWORD kCommitted = MEM_RESERVE | MEM_COMMIT;
  void* data = nullptr;
  if (const size_t large = in_large_pages(bytes, pages)) {
    data = VirtualAlloc(nullptr, large, kCommitted | MEM_LARGE_PAGES, PAGE_READWRITE);
  }
  if (!data) data = VirtualAlloc(nullptr, bytes, kCommitted, PAGE_READWRITE);
  if (!data) throw allocation_error(bytes, GetLastError());
  region_ = Region(data, bytes, free_pages);
}

// Windows gives large pages only to those who ask.
void avoid_large_pages(std::span<const std::byte>) {}

bool discard(std::span<std::byte> pages) {
  if (!VirtualAlloc(pages.data(), pages.size(), MEM_RESET, PAGE_READWRITE)) return false;
  VirtualUnlock(pages.data(), pages.size());  // as in FileMapping::release
  return true;
}

SharedRegion create_shared(size_t bytes, Pages pages) {
  std::optional<SharedRegion> shared;
  if (const size_t large = in_large_pages(bytes, pages)) {
    shared = map_section(create_section(large, SEC_LARGE_PAGES), bytes, FILE_MAP_LARGE_PAGES);
  }
  if (!shared) shared = map_section(create_section(bytes, 0), bytes, 0);
  if (!shared) throw allocation_error(bytes, GetLastError());
  return std::move(*shared);
}

std::optional<SharedRegion> open_shared(uint32_t process, intptr_t handle, size_t bytes) {
  const Handle owner = own(OpenProcess(PROCESS_DUP_HANDLE, FALSE, process));
  HANDLE copy;
  if (!owner || !DuplicateHandle(raw(owner), reinterpret_cast<HANDLE>(handle), GetCurrentProcess(),
                                 &copy, 0, FALSE, DUPLICATE_SAME_ACCESS)) {
    return std::nullopt;
  }
  auto shared = map_section(own(copy), bytes, 0);
  MEMORY_BASIC_INFORMATION view;
  if (shared && VirtualQuery(shared->region.data(), &view, sizeof view) &&
      view.RegionSize >= bytes) {
    return shared;
  }
  return std::nullopt;
}

// The \\?\ form has no limit, but must be absolute and normalised.
std::filesystem::path without_length_limit(const std::filesystem::path& path) {
  constexpr size_t kRoomForFileName = 100;
  std::wstring full(GetFullPathNameW(path.c_str(), 0, nullptr, nullptr), L'\0');
  full.resize(GetFullPathNameW(path.c_str(), full.size(), full.data(), nullptr));
  const bool prefixed = full.starts_with(LR"(\\?\)") || full.starts_with(LR"(\\.\)");
  if (prefixed || full.size() + kRoomForFileName < MAX_PATH) return path;
  return full.starts_with(LR"(\\)") ? LR"(\\?\UNC\)" + full.substr(2) : LR"(\\?\)" + full;
}

FileMapping::FileMapping(const std::filesystem::path& path) {
  const auto failure = [&](const std::string& reason) {
    return Error("Cannot read " + to_utf8(path.native()) + ": " + reason);
  };
  // Backup semantics let a folder open, so that it is named as one and not as "access denied".
  const Handle file = own(CreateFileW(without_length_limit(path).c_str(), GENERIC_READ,
                                      FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE,
                                      nullptr, OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS, nullptr));
  BY_HANDLE_FILE_INFORMATION about;
  if (!file || !GetFileInformationByHandle(raw(file), &about)) {
    throw failure(error_text(GetLastError()));
  }
  if (about.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY) throw failure("it is not a file.");
  const size_t size = size_t{about.nFileSizeHigh} << 32 | about.nFileSizeLow;
  if (size == 0) return;
  const Handle section = own(CreateFileMappingW(raw(file), nullptr, PAGE_READONLY, 0, 0, nullptr));
  void* data = section ? MapViewOfFile(raw(section), FILE_MAP_READ, 0, 0, size) : nullptr;
  if (!data) throw failure(error_text(GetLastError()));
  region_ = Region(data, size, unmap);
}

void FileMapping::prefetch(size_t offset, size_t bytes) const {
  WIN32_MEMORY_RANGE_ENTRY range{const_cast<std::byte*>(view(offset, bytes).data()), bytes};
  if (bytes > 0) PrefetchVirtualMemory(GetCurrentProcess(), 1, &range, 0);
}

void FileMapping::release(size_t offset, size_t bytes) const {
  // Unlocking pages that are not locked takes them out of the working set.
  void* start = const_cast<std::byte*>(view(offset, bytes).data());
  if (bytes > 0) VirtualUnlock(start, bytes);
}

}  // namespace platform
