#include <algorithm>
#include <bit>

#include "platform/windows/win32.h"

namespace platform {
namespace {

constexpr int kGroupSize = 64;

// A process mask covers one group. One that excludes nothing leaves the other groups open too.
std::optional<GROUP_AFFINITY> confinement() {
  DWORD_PTR allowed, all;
  GROUP_AFFINITY affinity;
  if (!GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all) || allowed == all ||
      !GetThreadGroupAffinity(GetCurrentThread(), &affinity)) {
    return std::nullopt;
  }
  affinity.Mask = allowed;
  return affinity;
}

int numa_node_of(int id) {
  PROCESSOR_NUMBER processor{WORD(id / kGroupSize), BYTE(id % kGroupSize), 0};
  USHORT node;
  return GetNumaProcessorNodeEx(&processor, &node) ? node : 0;
}

// Read once: after a thread has moved to another group, Windows no longer reports the mask.
const std::vector<LogicalProcessor>& usable_processors() {
  static const std::vector<LogicalProcessor> usable = [] {
    std::vector<std::byte> records;
    DWORD size = 0;
    while (!GetLogicalProcessorInformationEx(
        RelationProcessorCore,
        reinterpret_cast<SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX*>(records.data()), &size)) {
      if (GetLastError() != ERROR_INSUFFICIENT_BUFFER) {
        throw Error("Cannot list the processors: " + error_text(GetLastError()));
      }
      records.resize(size);
    }
    auto processors = parse_cores({records.data(), size}, confinement());
    for (auto& processor : processors) processor.numa_node = numa_node_of(processor.id);
    return processors;
  }();
  return usable;
}

KAFFINITY usable_in_group(WORD group) {
  KAFFINITY mask = 0;
  for (const LogicalProcessor& processor : usable_processors()) {
    if (processor.id / kGroupSize == group) mask |= KAFFINITY{1} << processor.id % kGroupSize;
  }
  return mask;
}

bool confine_current_thread(WORD group, KAFFINITY wanted) {
  const GROUP_AFFINITY affinity{wanted & usable_in_group(group), group, {}};
  return affinity.Mask != 0 && SetThreadGroupAffinity(GetCurrentThread(), &affinity, nullptr);
}

}  // namespace

std::vector<LogicalProcessor> parse_cores(std::span<const std::byte> records,
                                          std::optional<GROUP_AFFINITY> confined_to) {
  std::vector<LogicalProcessor> processors;
  while (!records.empty()) {
    const auto& record =
        *reinterpret_cast<const SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX*>(records.data());
    records = records.subspan(record.Size);
    const GROUP_AFFINITY& core = record.Processor.GroupMask[0];  // A core never spans groups.
    KAFFINITY usable = core.Mask;
    if (confined_to) usable &= confined_to->Group == core.Group ? confined_to->Mask : 0;
    const int first = core.Group * kGroupSize;
    for (; usable; usable &= usable - 1) {
      processors.push_back({first + std::countr_zero(usable), first + std::countr_zero(core.Mask),
                            0, record.Processor.EfficiencyClass});
    }
  }
  std::ranges::sort(processors, {}, &LogicalProcessor::id);
  return processors;
}

std::vector<LogicalProcessor> topology() { return usable_processors(); }

bool pin_current_thread(int processor) {
  return processor >= 0 && processor / kGroupSize <= MAXWORD &&
         confine_current_thread(processor / kGroupSize, KAFFINITY{1} << processor % kGroupSize);
}

void unpin_current_thread() {
  GROUP_AFFINITY current;
  if (GetThreadGroupAffinity(GetCurrentThread(), &current)) {
    confine_current_thread(current.Group, ~KAFFINITY{0});
  }
}

void favour_current_thread() {
  SetThreadPriority(GetCurrentThread(), THREAD_PRIORITY_ABOVE_NORMAL);
}

void opt_out_of_power_throttling() {
  // A policy that is in the control mask and not in the state mask is switched off.
  PROCESS_POWER_THROTTLING_STATE state{PROCESS_POWER_THROTTLING_CURRENT_VERSION,
                                       PROCESS_POWER_THROTTLING_EXECUTION_SPEED, 0};
  // Looked up by name because Wine 8 lacks it.
  if (const auto address = GetProcAddress(GetModuleHandleW(L"kernel32"), "SetProcessInformation")) {
    const auto set = std::bit_cast<decltype(&SetProcessInformation)>(address);
    set(GetCurrentProcess(), ProcessPowerThrottling, &state, sizeof state);
  }
}

// Windows gives a thread the tile state when it first uses it.
bool request_amx() { return cpu_features().amx; }

}  // namespace platform
