// The persistent threads that run every CPU op.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <thread>
#include <vector>

namespace windlass {

using Bytes = std::span<const uint8_t>;

// A task, and the end of the run of tasks that its thread will probably go on with.
struct Claim {
  int task;
  int run_end;
  int thread;
};

// Tasks that may run in any order, once those of the stage before have ended. It refers to its
// work, which must not throw.
struct Stage {
  template <class Work>
  Stage(int tasks, const Work& work)
      : tasks(tasks),
        state(&work),
        call([](const void* state, Claim claim) { (*static_cast<const Work*>(state))(claim); }) {
    if constexpr (requires { work.reads(Claim{}); }) {
      reads = [](const void* state, Claim claim) {
        return static_cast<const Work*>(state)->reads(claim);
      };
    }
  }

  int tasks;
  const void* state;
  void (*call)(const void* state, Claim);
  // What a run of tasks reads first. Its thread fetches that while it waits for the stage before.
  Bytes (*reads)(const void* state, Claim) = nullptr;
  // Each team's first task, then the end. If empty, teams get equal runs.
  std::span<const int> team_starts{};
  bool stays_in_team = false;
};

// Each thread starts on its own run of adjacent tasks, which keeps its memory reads sequential,
// and then steals, first within its team. A team is an equal run of the threads, and stands for a
// NUMA node. A stage ends when its tasks do, so a thread that never gets a core delays nothing.
class Pool {
 public:
  static constexpr int kMostStages = 5;

  // Thread 0 is whoever calls `run`, and is never pinned: threads and programs that it starts
  // would inherit that. `processors` is empty, or has an entry for each thread.
  Pool(int threads, const std::vector<int>& processors, int teams = 1);
  ~Pool();

  int threads() const { return static_cast<int>(queues_.size()); }
  int teams() const { return teams_; }

  // One caller at a time. Stages hand over far more quickly than separate calls do. Threads
  // prefetch the `notes` that their tasks will consult, and the caller's nearest stack frames.
  void run(std::initializer_list<Stage> stages, Bytes notes = {});

  // Calls work(task, thread) for each task.
  template <class Work>
  void run(int tasks, const Work& work) {
    if (tasks == 1) return work(0, 0);
    run({Stage(tasks, [&](Claim claim) { work(claim.task, claim.thread); })});
  }

 private:
  // Addresses to prefetch. A late thread may see stale ones, which does no harm.
  class Hint {
   public:
    void set(const void* start, size_t bytes);
    template <class Enough>
    void fetch(const Enough& enough) const;

   private:
    std::atomic<uintptr_t> start_{0}, bytes_{0};
  };
  // A thread's part of each stage.
  struct alignas(128) Queue {
    std::atomic<uint64_t> range[kMostStages]{};  // the next task in the low half, the end above
    Hint reads[kMostStages];
  };
  struct alignas(128) Progress {
    std::atomic<int> unfinished{0};
    std::atomic<bool> stays_in_team{false};
    const Stage* stage = nullptr;  // read only after claiming one of its tasks
  };

  int first_thread(int team) const;
  void deal(int place, const Stage&);
  void work_on(uint32_t job, int thread);
  bool await_stage(int place, uint32_t job, int thread);
  void drain(int place, int thread);
  void serve(int thread);
  void await_job(uint32_t seen);
  void stop();

  std::vector<Queue> queues_;
  int teams_;
  std::vector<std::thread> workers_;
  alignas(128) std::atomic<uint32_t> job_{0};  // a serial number, above the number of stages
  std::atomic<bool> stopping_{false};
  Hint notes_, frames_;
  Progress progress_[kMostStages];
  alignas(128) std::atomic<int> sleepers_{0};
};

}  // namespace windlass
