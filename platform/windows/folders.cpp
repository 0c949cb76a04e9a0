#include "platform/windows/win32.h"
// After windows.h.
#include <aclapi.h>

#include <array>

namespace platform {

void make_private_folder(const std::filesystem::path& path) {
  const auto failure = [&](const std::string& reason) {
    return Error("Cannot make " + to_utf8(path.native()) + " private: " + reason);
  };
  const auto require = [&](bool succeeded) {
    if (!succeeded) throw failure(error_text(GetLastError()));
  };
  const auto check = [&](DWORD code) {
    if (code != ERROR_SUCCESS) throw failure(error_text(code));
  };

  HANDLE opened = nullptr;
  require(OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &opened));
  const Handle token = own(opened);
  // An elevated process makes its files in the name of the administrators, not of its user.
  alignas(TOKEN_USER) std::array<std::byte, 256> user_bytes, maker_bytes;
  DWORD size = 0;
  require(GetTokenInformation(raw(token), TokenUser, user_bytes.data(), user_bytes.size(), &size));
  require(
      GetTokenInformation(raw(token), TokenOwner, maker_bytes.data(), maker_bytes.size(), &size));
  const PSID user = reinterpret_cast<TOKEN_USER*>(user_bytes.data())->User.Sid;
  const PSID maker = reinterpret_cast<TOKEN_OWNER*>(maker_bytes.data())->Owner;

  // The list is protected, so that it inherits nothing from above. All within inherits from it.
  alignas(DWORD) std::array<std::byte, 256> list_bytes;
  const auto list = reinterpret_cast<ACL*>(list_bytes.data());
  SECURITY_DESCRIPTOR security;
  require(InitializeAcl(list, list_bytes.size(), ACL_REVISION) &&
          AddAccessAllowedAceEx(list, ACL_REVISION, OBJECT_INHERIT_ACE | CONTAINER_INHERIT_ACE,
                                FILE_ALL_ACCESS, user) &&
          InitializeSecurityDescriptor(&security, SECURITY_DESCRIPTOR_REVISION) &&
          SetSecurityDescriptorDacl(&security, true, list, false) &&
          SetSecurityDescriptorControl(&security, SE_DACL_PROTECTED, SE_DACL_PROTECTED));
  SECURITY_ATTRIBUTES attributes{sizeof(attributes), &security, false};
  const bool made = CreateDirectoryW(path.c_str(), &attributes);
  require(made || GetLastError() == ERROR_ALREADY_EXISTS);

  const Handle folder = own(CreateFileW(
      path.c_str(), READ_CONTROL | WRITE_DAC | FILE_READ_ATTRIBUTES | FILE_LIST_DIRECTORY,
      FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE, nullptr, OPEN_EXISTING,
      FILE_FLAG_BACKUP_SEMANTICS | FILE_FLAG_OPEN_REPARSE_POINT, nullptr));
  require(static_cast<bool>(folder));
  BY_HANDLE_FILE_INFORMATION file;
  require(GetFileInformationByHandle(raw(folder), &file));
  if (!(file.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY) ||
      (file.dwFileAttributes & FILE_ATTRIBUTE_REPARSE_POINT)) {
    throw failure("it is not a plain folder.");
  }
  DWORD volume = 0;
  require(GetVolumeInformationByHandleW(raw(folder), nullptr, 0, nullptr, nullptr, &volume, nullptr,
                                        0));
  if (!(volume & FILE_PERSISTENT_ACLS)) throw failure("its disk keeps no permissions.");

  PSID owner = nullptr;
  PSECURITY_DESCRIPTOR descriptor = nullptr;
  check(GetSecurityInfo(raw(folder), SE_FILE_OBJECT, OWNER_SECURITY_INFORMATION, &owner, nullptr,
                        nullptr, nullptr, &descriptor));
  const bool ours = owner && (EqualSid(owner, user) || EqualSid(owner, maker));
  LocalFree(descriptor);
  if (!ours) throw failure("it belongs to another user.");

  if (made) return;
  check(SetSecurityInfo(raw(folder), SE_FILE_OBJECT,
                        DACL_SECURITY_INFORMATION | PROTECTED_DACL_SECURITY_INFORMATION, nullptr,
                        nullptr, list, nullptr));
}

}  // namespace platform
