#include "csrc/pool.h"

#include <algorithm>
#include <stdexcept>

#include "csrc/spin.h"
#include "platform/platform.h"

namespace windlass {
namespace {

using Clock = std::chrono::steady_clock;
constexpr auto kRelaxed = std::memory_order_relaxed;

// Long enough to stay awake from one token's last op to the next one's first.
constexpr std::chrono::milliseconds kSpinBeforeSleep{3};
// Shorter than a time slice. A thread that shares its core then loses it between jobs, and not in
// the middle of a task that all the others wait for.
constexpr std::chrono::microseconds kOfferCoreEvery{700};
constexpr size_t kMostEarlyBytes = 192 << 10;
constexpr size_t kFrameBytes = 1792;
constexpr uint64_t kEnd = uint64_t{1} << 32;
constexpr uint32_t kNextJob = 8;

int share_start(int total, int index, int shares) {
  return static_cast<int>((int64_t{total} * index + shares - 1) / shares);
}

// Owners take from the front and thieves from the back. False if no task is left.
bool take(std::atomic<uint64_t>& range, bool own, Claim& claim) {
  uint64_t seen = range.load(kRelaxed);
  while (seen % kEnd < seen / kEnd) {
    if (range.compare_exchange_weak(seen, own ? seen + 1 : seen - kEnd, std::memory_order_acquire,
                                    kRelaxed)) {
      claim.run_end = static_cast<int>(seen / kEnd);
      claim.task = own ? static_cast<int>(seen % kEnd) : claim.run_end - 1;
      return true;
    }
  }
  return false;
}

void await_zero(const std::atomic<int>& count) {
  spin_until([&] { return count.load(std::memory_order_acquire) == 0; },
             std::chrono::nanoseconds::max());
}

size_t checked_count(int threads, const std::vector<int>& processors, int teams) {
  if (teams < 1 || threads < teams || (!processors.empty() && std::ssize(processors) != threads)) {
    throw std::invalid_argument(
        "a pool needs a thread for each team, and a processor for each thread or for none");
  }
  return threads;
}

}  // namespace

void Pool::Hint::set(const void* start, size_t bytes) {
  start_.store(reinterpret_cast<uintptr_t>(start), kRelaxed);
  bytes_.store(bytes, kRelaxed);
}

template <class Enough>
void Pool::Hint::fetch(const Enough& enough) const {
  const uintptr_t start = start_.load(kRelaxed), bytes = bytes_.load(kRelaxed);
  for (uintptr_t at = 0; at < bytes && (at % 512 || !enough()); at += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(start + at), 0, 2);
  }
}

Pool::Pool(int threads, const std::vector<int>& processors, int teams)
    : queues_(checked_count(threads, processors, teams)), teams_(teams) {
  platform::opt_out_of_power_throttling();
  try {
    for (int thread = 1; thread < threads; ++thread) {
      const int processor = processors.empty() ? -1 : processors[thread];
      workers_.emplace_back([this, thread, processor] {
        if (processor >= 0) platform::pin_current_thread(processor);
        serve(thread);
      });
    }
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  job_ += kNextJob;
  platform::wake_all(job_);
  for (std::thread& worker : workers_) worker.join();
}

int Pool::first_thread(int team) const { return share_start(threads(), team, teams_); }

void Pool::run(std::initializer_list<Stage> stages, Bytes notes) {
  const Stage* used[kMostStages];
  int count = 0;
  for (const Stage& stage : stages) {
    if (stage.tasks == 0) continue;
    if (count == kMostStages) throw std::invalid_argument("a job has too many stages");
    used[count++] = &stage;
  }
  if (count == 0) return;
  for (int place = 0; place < count; ++place) {
    progress_[place].stage = used[place];
    progress_[place].stays_in_team.store(used[place]->stays_in_team, kRelaxed);
    progress_[place].unfinished.store(used[place]->tasks, kRelaxed);
  }
  for (int place = 0; place < count; ++place) deal(place, *used[place]);
  const uint32_t job = (job_.load(kRelaxed) / kNextJob + 1) * kNextJob + count;
  notes_.set(notes.data(), notes.size());
  frames_.set(used + kMostStages, notes.empty() ? 0 : kFrameBytes);
  job_ = job;
  if (sleepers_ > 0) platform::wake_all(job_);
  work_on(job, 0);
  await_zero(progress_[count - 1].unfinished);
}

void Pool::deal(int place, const Stage& stage) {
  const auto team_start = [&](int team) {
    return stage.team_starts.empty() ? share_start(stage.tasks, team, teams_)
                                     : stage.team_starts[team];
  };
  for (int team = 0; team < teams_; ++team) {
    const int start = team_start(team), tasks = team_start(team + 1) - start;
    const int leader = first_thread(team), members = first_thread(team + 1) - leader;
    for (int member = 0, first = start; member < members; ++member) {
      const int end = start + share_start(tasks, member + 1, members);
      Queue& queue = queues_[leader + member];
      const bool early = stage.reads && place > 0 && first < end;
      const Bytes reads = early ? stage.reads(stage.state, {first, end, leader + member}) : Bytes();
      queue.reads[place].set(reads.data(), std::min(reads.size(), kMostEarlyBytes));
      queue.range[place].store(first + end * kEnd, std::memory_order_release);
      first = end;
    }
  }
}

void Pool::work_on(uint32_t job, int thread) {
  for (int place = 0; place < static_cast<int>(job % kNextJob); ++place) {
    if (place > 0 && !await_stage(place, job, thread)) return;
    drain(place, thread);
  }
}

// False if the job has ended without this thread. It holds no task meanwhile.
bool Pool::await_stage(int place, uint32_t job, int thread) {
  const auto over = [&] {
    return progress_[place - 1].unfinished.load(kRelaxed) == 0 || job_.load(kRelaxed) != job;
  };
  queues_[thread].reads[place].fetch(over);
  spin_until(over, std::chrono::nanoseconds::max());
  return job_.load(kRelaxed) == job;
}

void Pool::drain(int place, int thread) {
  Progress& progress = progress_[place];
  const int team = static_cast<int>(int64_t{thread} * teams_ / threads());
  const int leader = first_thread(team), members = first_thread(team + 1) - leader;
  for (int step = 0; step < threads(); ++step) {
    if (step >= members && progress.stays_in_team.load(kRelaxed)) return;
    const int owner =
        step < members ? leader + (thread - leader + step) % members : (leader + step) % threads();
    int finished = 0;
    for (Claim claim{0, 0, thread}; take(queues_[owner].range[place], step == 0, claim);) {
      // A late thread may have claimed a task of the next job.
      if (place > 0 && finished == 0) await_zero(progress_[place - 1].unfinished);
      progress.stage->call(progress.stage->state, claim);
      ++finished;
    }
    if (finished &&
        progress.unfinished.fetch_sub(finished, std::memory_order_release) == finished) {
      return;
    }
  }
}

void Pool::serve(int thread) {
  auto offered = Clock::now();
  for (uint32_t seen = 0;;) {
    await_job(seen);
    seen = job_;
    if (stopping_) return;
    for (const Hint* hint : {&frames_, &notes_}) hint->fetch([] { return false; });
    work_on(seen, thread);
    if (Clock::now() - offered > kOfferCoreEvery) {
      std::this_thread::yield();
      offered = Clock::now();
    }
  }
}

void Pool::await_job(uint32_t seen) {
  const auto started = [&] { return job_ != seen; };
  if (spin_until(started, kSpinBeforeSleep)) return;
  ++sleepers_;
  while (!started()) platform::sleep_while_equal(job_, seen);
  --sleepers_;
}

}  // namespace windlass
