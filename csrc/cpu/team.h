// The threads of one call.
//
// They are those of torch's own OpenMP pool, so two pools never spin against each other. A call enters the
// pool once. Within it, whichever thread is free takes the next task, and nobody waits for a thread that
// holds none, so a core that is busy with another process just does less. No result depends on who ran a
// task: sums over tasks are kept apart, and added in the tasks' order.
#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>

#include "simd.h"

namespace fastdims {

// One of `parts` nearly equal ranges that cover [0, total), and begin at multiples of `multiple`.
struct Slice {
  Index begin, end;

  Slice(Index total, Index parts, Index part, Index multiple = 1) {
    Index units = divide_up(total, multiple);
    begin = std::min(total, units * part / parts * multiple);
    end = std::min(total, units * (part + 1) / parts * multiple);
  }
  Index size() const { return end - begin; }
};

class Team {
 public:
  // Under this cost, some 200 microseconds of work, waking a helper and waiting for it gains nothing.
  static inline std::atomic<double> least_shared_cost = 2e7;

  // Calls work(team) on this thread. `cost` is a rough count of multiply-adds: a small job gets no helpers.
  static void gather(int threads, double cost, const std::function<void(Team&)>& work);

  int size() const { return size_; }
  // How many tasks to cut even work into, so that a slow thread holds up little of it.
  Index shares() const { return size_ == 1 ? 1 : 4 * size_; }
  // Calls task(0) to task(count - 1), starting them in that order, and returns when all are done.
  void run(Index count, const std::function<void(Index)>& task);
  // Calls body(0) to body(count - 1), for work too small to be a task of its own.
  template <class Body>
  void for_each_row(Index count, Body body) {
    const Index tasks = std::min(shares(), divide_up(count, 16));
    run(tasks, [&](Index task) {
      const Slice rows(count, tasks, task);
      for (Index row = rows.begin; row < rows.end; ++row) body(row);
    });
  }

 private:
  Team(int size, const std::function<void(Team&)>& work) : size_(size), work_(work) {}

  void lead();
  void help();
  void take_tasks();
  void keep_error();
  void wake();
  template <class Condition>
  void wait_until(Condition holds, const std::atomic<int>& awaited_core);

  const int size_;
  const std::function<void(Team&)>& work_;
  const std::function<void(Index)>* task_ = nullptr;
  Index task_count_ = 0;
  std::atomic<Index> unclaimed_ = 0, unfinished_ = 0;
  std::atomic<int> sleepers_ = 0;
  std::atomic<int> leader_core_ = -1, helper_core_ = -1;  // where each last looked for a task
  std::atomic<bool> dismissed_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::exception_ptr error_;
};

}  // namespace fastdims
