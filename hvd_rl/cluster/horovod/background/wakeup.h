// Wakes Horovod's background thread when any process set has a new tensor for it.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>

namespace horovod::background {

class Wakeup {
public:
  void Ring() {
    std::lock_guard<std::mutex> lock(mutex_);
    ++rings_;
    rung_.notify_one();
  }

  // Returns at once if `has_work`. That is asked without our lock, since a queue holds its own while it rings.
  template <typename HasWork> void Sleep(std::chrono::steady_clock::duration limit, HasWork has_work) {
    std::unique_lock<std::mutex> lock(mutex_);
    const uint64_t rings_before = rings_;
    lock.unlock();
    if (has_work()) {
      return;
    }
    lock.lock();
    rung_.wait_for(lock, limit, [&] { return rings_ != rings_before; });
  }

private:
  std::mutex mutex_;
  std::condition_variable rung_;
  uint64_t rings_ = 0;
};

inline Wakeup& wakeup = *new Wakeup; // never destroyed, since the thread may sleep on it while the process exits

} // namespace horovod::background
