// What every system must do. tests/test_native.py and tests/parallel/ cover files and processes.
#include <doctest/doctest.h>

#include <algorithm>
#include <thread>

#include "platform/platform.h"

using namespace platform;
using namespace std::chrono_literals;

namespace {

template <typename Owner>
void check_fresh(const Owner& memory, size_t bytes) {
  REQUIRE(memory.size() == bytes);
  CHECK(reinterpret_cast<uintptr_t>(memory.data()) % 4096 == 0);
  CHECK(std::count(memory.data(), memory.data() + bytes, std::byte{0}) == bytes);
  std::fill_n(memory.data(), bytes, std::byte{0xff});
}

std::atomic<uint64_t>& word(const SharedMemory& memory, int index) {
  return reinterpret_cast<std::atomic<uint64_t>*>(memory.data())[index];
}

}  // namespace

TEST_CASE_TEMPLATE("memory is zeroed, aligned and writable", Owner, Memory, SharedMemory) {
  for (Pages pages : {Pages::kNormal, Pages::kLarge}) {
    for (size_t bytes : {0, 1, 4096, 4097, (2 << 20) + 1}) check_fresh(Owner(bytes, pages), bytes);
  }
}

TEST_CASE_TEMPLATE("moving hands the memory over", Owner, Memory, SharedMemory) {
  Owner first(100);
  std::byte* data = first.data();
  Owner second(std::move(first));
  CHECK(first.data() == nullptr);
  CHECK(first.size() == 0);
  Owner third(5000);
  third = std::move(second);
  CHECK(third.data() == data);
  check_fresh(third, 100);
}

TEST_CASE_TEMPLATE("a size that would overflow is refused", Owner, Memory, SharedMemory) {
  CHECK_THROWS_WITH_AS(Owner(SIZE_MAX, Pages::kLarge), doctest::Contains("18446744073709551615"),
                       Error);
}

TEST_CASE("a region is freed once, with its size") {
  static size_t freed;
  std::byte bytes[8];
  {
    Region region(bytes, 8, [](std::byte*, size_t size) { freed += size; });
    Region moved = std::move(region);
    CHECK(freed == 0);
  }
  CHECK(freed == 8);
}

TEST_CASE("a ticket opens the same memory, which then outlives its maker") {
  std::optional<SharedMemory> maker(5000);
  maker->data()[4999] = std::byte{7};
  const SharedMemory opened(maker->ticket());
  maker.reset();
  CHECK(opened.size() == 5000);
  CHECK(SharedMemory(opened.ticket()).data()[4999] == std::byte{7});
}

TEST_CASE("a stale ticket opens nothing, even if its handle is in use again") {
  const auto stale = SharedMemory(1 << 20).ticket();
  CHECK_THROWS_AS(SharedMemory{stale}, Error);
  for (size_t bytes : {1, 1 << 20}) {
    const SharedMemory later(bytes);
    auto reused = stale;
    reused.handle = later.ticket().handle;
    CHECK_THROWS_AS(SharedMemory{reused}, Error);
  }
}

TEST_CASE("a shared wait times out only while the word is unchanged") {
  const SharedMemory memory(8);
  CHECK_FALSE(memory.wait_while_equal(word(memory, 0), 0, 0s, 0s));
  CHECK_FALSE(memory.wait_while_equal(word(memory, 0), 0, 1ms, 5ms));
  word(memory, 0) = uint64_t{1} << 40;
  CHECK(memory.wait_while_equal(word(memory, 0), 0, 0s, 0s));
}

// A lost waking shows as a hang, since no wait here times out.
TEST_CASE("no waking is lost among sleepers with their own views of the memory") {
  int players = 3, laps = 300;
  SUBCASE("few") {}
  SUBCASE("more than Windows has seats for") { players = 70, laps = 1; }

  const SharedMemory memory(8);
  std::vector<std::thread> threads;
  for (int player = 0; player < players; ++player) {
    threads.emplace_back([&, player] {
      const SharedMemory own(memory.ticket());
      std::atomic<uint64_t>& turn = word(own, 0);
      for (int lap = 0; lap < laps; ++lap) {
        const uint64_t mine = 1 + lap * players + player;
        for (uint64_t now; (now = turn) != mine;) own.wait_while_equal(turn, now, 0s, 24h);
        turn = mine + 1;
        own.wake_all();
      }
    });
  }
  std::this_thread::sleep_for(50ms);
  word(memory, 0) = 1;
  memory.wake_all();
  for (auto& thread : threads) thread.join();
  CHECK(word(memory, 0) == 1 + players * laps);
}

TEST_CASE("wake_all wakes every thread") {
  std::atomic<uint32_t> gate = 0, passed = 0;
  std::vector<std::thread> threads(4);
  for (auto& thread : threads) {
    thread = std::thread([&] {
      while (gate == 0) sleep_while_equal(gate, 0);
      ++passed;
    });
  }
  std::this_thread::sleep_for(20ms);
  gate = 1;
  wake_all(gate);
  for (auto& thread : threads) thread.join();
  CHECK(passed == 4);
  sleep_while_equal(gate, 0);
}

TEST_CASE("threads pin to the listed processors only, and the list stays") {
  const auto processors = topology();
  REQUIRE_FALSE(processors.empty());
  CHECK(std::ranges::is_sorted(processors, {}, &LogicalProcessor::id));
  opt_out_of_power_throttling();
  for (const LogicalProcessor& processor : processors) {
    CHECK(processor.core <= processor.id);
    CHECK(pin_current_thread(processor.id));
  }
  for (int absent : {-1, processors.back().id + 1, 1 << 22})
    CHECK_FALSE(pin_current_thread(absent));
  CHECK(topology().size() == processors.size());
  unpin_current_thread();
}

TEST_CASE("features agree with the compiler's own detection") {
  const CpuFeatures features = cpu_features();
  CHECK(features.avx2 == (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")));
  CHECK(features.avx512_vnni ==
        (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vl")));
  CHECK(features.avx512_bf16 ==
        (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512bitalg")));
  if (!features.amx) CHECK_FALSE(request_amx());
}
