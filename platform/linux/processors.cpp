#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "platform/linux/machine.h"

namespace platform {
namespace {

constexpr int kMaxProcessors = 8192;  // The most that an x86-64 kernel can be built for.
using Mask = std::array<cpu_set_t, kMaxProcessors / CPU_SETSIZE>;

// Linux keeps a mask per thread and none for the process, so this is read before any is pinned.
const std::vector<int>& usable_processors() {
  static const std::vector<int> usable = [] {
    Mask mask{};
    sched_getaffinity(getpid(), sizeof mask, mask.data());
    std::vector<int> ids;
    for (int id = 0; id < kMaxProcessors; ++id) {
      if (CPU_ISSET_S(id, sizeof mask, mask.data())) ids.push_back(id);
    }
    return ids;
  }();
  return usable;
}

bool confine_current_thread(std::span<const int> processors) {
  Mask mask{};
  for (int id : processors) CPU_SET_S(id, sizeof mask, mask.data());
  return sched_setaffinity(0, sizeof mask, mask.data()) == 0;
}

}  // namespace

std::vector<LogicalProcessor> topology() { return read_topology("/", usable_processors()); }

bool pin_current_thread(int processor) {
  return std::ranges::binary_search(usable_processors(), processor) &&
         confine_current_thread({&processor, 1});
}

void unpin_current_thread() { confine_current_thread(usable_processors()); }

// A higher priority takes a privilege. But since Linux 6.12 any thread may ask for a short time
// slice, which lets it preempt those with longer ones. Older kernels ignore the request.
void favour_current_thread() {
  struct {  // sched_attr, which older C libraries lack
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t runtime, deadline, period;
  } attributes{};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) != 0) return;
  if (attributes.policy != SCHED_OTHER) return;
  attributes.runtime = 100'000;  // nanoseconds, the least allowed
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}

void opt_out_of_power_throttling() {}

bool request_amx() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;  // ARCH_REQ_XCOMP_PERM
  return cpu_features().amx && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

}  // namespace platform
