#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "platform/system.h"

namespace platform {

void make_private_folder(const std::filesystem::path& path) {
  const auto failure = [&](const std::string& reason) {
    return Error("Cannot make " + path.native() + " private: " + reason + ".");
  };
  const auto require = [&](bool succeeded) {
    if (!succeeded) throw failure(std::generic_category().message(errno));
  };
  require(mkdir(path.c_str(), S_IRWXU) == 0 || errno == EEXIST);
  const Handle folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  require(static_cast<bool>(folder));
  struct stat status;
  require(fstat(folder.value(), &status) == 0);
  if (status.st_uid != geteuid()) throw failure("it belongs to another user");
  require(fchmod(folder.value(), S_IRWXU) == 0 && fstat(folder.value(), &status) == 0);
  if (status.st_mode & (S_IRWXG | S_IRWXO)) throw failure("its disk keeps no permissions");
}

}  // namespace platform
