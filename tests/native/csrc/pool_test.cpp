#include "csrc/pool.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <chrono>
#include <numeric>
#include <random>

using namespace windlass;

TEST_CASE("each task runs once, and the caller sees what it wrote") {
  std::mt19937 random(1);
  for (const int threads : {1, 2, 5}) {
    Pool pool(threads, {});
    for (int job = 0; job < 1500; ++job) {
      std::vector<int> runs(random() % 40), by_thread(threads);
      pool.run(static_cast<int>(runs.size()), [&](int task, int thread) {
        ++runs[task];
        ++by_thread.at(thread);
      });
      REQUIRE(std::ranges::count(runs, 1) == std::ssize(runs));
    }
  }
}

TEST_CASE("a stage sees all that the one before it wrote, for any number of teams") {
  std::mt19937 random(1);
  for (const auto& [threads, teams] : {std::pair{1, 1}, {3, 2}, {5, 1}, {5, 5}}) {
    Pool pool(threads, {}, teams);
    for (int job = 0; job < 500; ++job) {
      std::vector<int> first(random() % 9), second(random() % 9), third(1 + random() % 9);
      const auto sum = [](const std::vector<int>& of) { return std::reduce(of.begin(), of.end()); };
      const auto one = [&](Claim claim) { first[claim.task] += 1; };
      const auto two = [&](Claim claim) { second[claim.task] += 1 + sum(first); };
      const auto three = [&](Claim claim) { third[claim.task] += sum(first) + sum(second); };
      pool.run({Stage(first.size(), one), Stage(second.size(), two), Stage(third.size(), three)});
      const int expected = first.size() + second.size() * (1 + first.size());
      REQUIRE(std::ranges::count(third, expected) == std::ssize(third));
    }
  }
}

TEST_CASE("tasks that stay in their team run on its threads") {
  Pool pool(5, {}, 2);
  const int starts[] = {0, 3, 10};
  std::vector<int> threads(10);
  const auto work = [&](Claim claim) { threads[claim.task] = claim.thread; };
  Stage stage(10, work);
  stage.team_starts = starts;
  stage.stays_in_team = true;
  pool.run({stage});
  for (int task = 0; task < 10; ++task) CHECK((threads[task] >= 3) == (task >= 3));
}

TEST_CASE("sleeping threads wake, and steal from one that is held up") {
  Pool pool(2, {});
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  constexpr int kTasks = 20;
  std::atomic<int> finished = 0;
  // Task 0 is the caller's first. It ends only if the other thread takes all the rest.
  pool.run(kTasks, [&](int task, int) {
    while (task == 0 && finished < kTasks - 1) std::this_thread::yield();
    ++finished;
  });
  CHECK(finished == kTasks);
}

TEST_CASE("a pool refuses a wrong size") {
  CHECK_THROWS(Pool(0, {}));
  CHECK_THROWS(Pool(2, {0}));
  CHECK_THROWS(Pool(2, {}, 3));
}
