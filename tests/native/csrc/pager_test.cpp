// The pager's threads under the sanitizers, and each system's unbuffered reads.
#include "csrc/paging/pager.h"

#include <doctest/doctest.h>

#include <cstring>
#include <fstream>
#include <numeric>
#include <random>
#include <thread>

using namespace windlass;
using File = platform::UnbufferedFile;

namespace {

constexpr int kLayers = 3, kExperts = 12, kSlots = 5;
constexpr size_t kMatrixBytes = 5000, kSlotBytes = 3 * File::room_for(kMatrixBytes);

struct RandomFile {
  explicit RandomFile(size_t size) : bytes(size, '\0') {
    std::ranges::generate(bytes, std::minstd_rand(1));
    std::ofstream(path, std::ios::binary) << bytes;
  }
  ~RandomFile() { std::filesystem::remove(path); }

  bool has(uint64_t offset, const void* data, size_t size) const {
    return std::memcmp(bytes.data() + offset, data, size) == 0;
  }

  const std::filesystem::path path = std::filesystem::temp_directory_path() /
                                     ("windlass-" + std::to_string(std::random_device()()));
  std::string bytes;
};

uint64_t offset_of(int layer, int place, int matrix) {
  return ((layer * kExperts + place) * 3 + matrix) * kMatrixBytes;
}

}  // namespace

TEST_CASE("unbuffered reads take any range, and notice a shorter file") {
  const RandomFile written(3 * File::kBlock + 7);
  const File file(written.path);
  const platform::Memory room(File::room_for(written.bytes.size()));
  for (const size_t offset : {0, 1, 4095, 4096, 12288}) {
    for (const size_t size : {size_t{1}, written.bytes.size() - offset}) {
      file.read(offset, size, room.data());
      CHECK(written.has(offset, room.data() + offset % File::kBlock, size));
    }
  }
  const auto shrunk = doctest::Contains("it has shrunk");
  CHECK_THROWS_WITH(file.read(12288, 8, room.data()), shrunk);
  std::filesystem::resize_file(written.path, 100);
  CHECK_THROWS_WITH(file.read(8192, 8, room.data()), shrunk);
  CHECK_THROWS_WITH(file.read(0, 8, room.data()), doctest::Contains("it has changed"));
  CHECK_THROWS_WITH(File(written.path.parent_path()), doctest::Contains("it is not a file"));
  CHECK(platform::discard({room.data(), room.size()}));
}

TEST_CASE("taken experts hold their own bytes while others are guessed, read and evicted") {
  const RandomFile written(offset_of(kLayers, 0, 0));
  const auto file = std::make_shared<File>(written.path);
  const platform::Memory memory(kLayers * kSlots * kSlotBytes);
  std::vector<int> all(kExperts);
  std::iota(all.begin(), all.end(), 0);
  std::vector banks(kLayers, ExpertBank(kExperts, all, std::vector<Expert>(kExperts)));
  Pager pager({0.7f, 0.985f, 0.35f, 0.2f});
  for (int layer = 0; layer < kLayers; ++layer) {
    std::vector<Source> sources;
    for (int i = 0; i < 3 * kExperts; ++i) sources.push_back({file, offset_of(layer, 0, i)});
    pager.add_layer(banks[layer], 0, {kMatrixBytes, kMatrixBytes, kMatrixBytes}, sources,
                    {memory.data() + layer * kSlots * kSlotBytes, kSlots * kSlotBytes});
  }
  std::atomic<bool> over = false;
  std::vector<std::thread> threads;
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([&] {
      platform::favour_current_thread();
      pager.read();
    });
  }
  threads.emplace_back([&] {
    for (std::minstd_rand random; !over;
         std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
      pager.limit(random() % (2 * memory.size()));
    }
  });

  std::minstd_rand random;
  const auto some = [&] {
    std::vector<int> places;
    std::ranges::sample(all, std::back_inserter(places), 1 + random() % kExperts, random);
    return places;
  };
  int wrong = 0;
  for (int step = 0; step < 150; ++step) {
    const int number = step % kLayers;
    PagedLayer& layer = *banks[number].paged;
    std::vector<int> left = some();
    pager.note_routing(layer, {left.data(), 1, static_cast<int>(left.size())});
    pager.guess(*banks[(step + 1) % kLayers].paged, some());
    while (!left.empty()) {
      const std::vector<int> taken = pager.take(layer, left, step % 2);
      for (const int place : taken) {
        const Expert& expert = layer.bank[place];
        for (int i = 0; const Matrix& matrix : {expert.gate, expert.up, expert.down}) {
          wrong += !written.has(offset_of(number, place, i++), matrix.data, kMatrixBytes);
        }
      }
      pager.release(layer, taken);
    }
  }
  over = true;
  pager.close();
  for (std::thread& thread : threads) thread.join();
  CHECK(wrong == 0);
}
