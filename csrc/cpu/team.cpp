#include "team.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>

#include <chrono>
#include <system_error>
#include <thread>
#include <vector>

namespace fastdims {
namespace {

// Long enough to bridge the serial parts of a call, and short against a scheduler's time slice.
constexpr std::chrono::microseconds kLongestSpin{150};

using ParallelRegion = void (*)(void (*body)(void*), void* argument, unsigned threads, unsigned flags);

// The GNU, LLVM and Intel runtimes all have this entry. A forked child has lost the pool's threads.
ParallelRegion parallel_region = [] {
  pthread_atfork(nullptr, nullptr, [] { parallel_region = nullptr; });
  return reinterpret_cast<ParallelRegion>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
}();

// -1 if it is unknown.
int current_core() {
#if defined(__linux__)
  return sched_getcpu();
#else
  return -1;
#endif
}

// Runs `member` on this thread and on up to `threads` - 1 others.
void run_on_threads(int threads, std::function<void()> member) {
  if (threads > 1 && parallel_region) {
    auto call = [](void* function) { (*static_cast<std::function<void()>*>(function))(); };
    return parallel_region(call, &member, threads, 0);
  }
  std::vector<std::thread> helpers;
  helpers.reserve(threads - 1);
  try {
    for (int helper = 1; helper < threads; ++helper) helpers.emplace_back(member);
  } catch (const std::system_error&) {
    // Fewer threads take the same tasks.
  }
  member();
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace

void Team::gather(int threads, double cost, const std::function<void(Team&)>& work) {
  Team team(cost < least_shared_cost ? 1 : std::max(threads, 1), work);
  std::thread::id leader = std::this_thread::get_id();
  run_on_threads(team.size_, [&] {
    [[maybe_unused]] FlushDenormals flush;
    std::this_thread::get_id() == leader ? team.lead() : team.help();
  });
  if (team.error_) std::rethrow_exception(team.error_);
}

void Team::run(Index count, const std::function<void(Index)>& task) {
  if (size_ == 1 || count == 1) {
    for (Index index = 0; index < count; ++index) task(index);
    return;
  }
  task_ = &task;
  task_count_ = count;
  unfinished_ = count;
  unclaimed_ = count;
  leader_core_ = current_core();
  wake();
  take_tasks();
  wait_until([&] { return unfinished_ == 0; }, helper_core_);
  if (error_) std::rethrow_exception(error_);
}

void Team::lead() {
  try {
    work_(*this);
  } catch (...) {
    keep_error();
  }
  dismissed_ = true;
  wake();
}

void Team::help() {
  while (!dismissed_) {
    helper_core_ = current_core();
    take_tasks();
    wait_until([&] { return unclaimed_ > 0 || dismissed_; }, leader_core_);
  }
}

void Team::take_tasks() {
  for (Index left = unclaimed_; left > 0; left = unclaimed_) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    // Only now may task_ be read: it cannot change while a claimed task is unfinished.
    try {
      (*task_)(task_count_ - left);
    } catch (...) {
      keep_error();
    }
    if (--unfinished_ == 0) wake();
  }
}

void Team::keep_error() {
  std::lock_guard lock(mutex_);
  error_ = std::current_exception();
}

void Team::wake() {
  if (sleepers_ == 0) return;
  std::lock_guard lock(mutex_);
  changed_.notify_all();
}

// Sleeping frees the core, perhaps for the very thread that is being waited for.
template <class Condition>
void Team::wait_until(Condition holds, const std::atomic<int>& awaited_core) {
  const bool is_in_its_way = awaited_core >= 0 && awaited_core == current_core();
  const auto deadline = std::chrono::steady_clock::now() + kLongestSpin;
  while (!is_in_its_way && std::chrono::steady_clock::now() < deadline) {
    if (holds()) return;
    relax();
  }
  std::unique_lock lock(mutex_);
  ++sleepers_;
  changed_.wait(lock, holds);
  --sleepers_;
}

}  // namespace fastdims
