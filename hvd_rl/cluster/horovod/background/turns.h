// Keeps a job's acting ranks out of its learners' collectives.
//
// Horovod's thread negotiates with every process set in every cycle, so each sum among the learners would first wait
// for all ranks of the job. Here the learners give the job, which is set 0, a turn only when one of them has a tensor
// for it, or when they have not heard from it for a while. Until then the other ranks' threads wait for that turn.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <vector>

#include "../common/controller.h"
#include "../common/global_state.h"
#include "wakeup.h"

namespace horovod::background {

class Turns {
public:
  // Changing the process sets needs a negotiation of its own in every cycle, which all ranks have to begin and end in
  // the same one. That is the cycle of the job's next collective.
  void AllowChangesFromNextCollective(bool allowed) { wanted_ = allowed ? kAllowed : kForbidden; }

  bool Skips(int set_id) const { return set_id == 0 && !job_has_turn_; }

  // Called once a set has been negotiated, and before its operations run.
  void Negotiated(common::HorovodGlobalState& state, int set_id, bool has_operations) {
    auto& set = state.process_set_table.Get(set_id);
    if (set_id == 0) {
      last_turn_ = Clock::now();
      if (const int wanted = has_operations ? wanted_.exchange(kUnchanged) : kUnchanged; wanted != kUnchanged) {
        state.dynamic_process_sets = wanted == kAllowed;
      }
    } else if (set.IsCurrentProcessIncluded()) {
      job_has_turn_ = state.dynamic_process_sets || LearnersWantTurn(state, set, has_operations);
    }
  }

private:
  using Clock = std::chrono::steady_clock;
  static constexpr int kUnchanged = 0, kAllowed = 1, kForbidden = 2;
  static constexpr int kBusyCyclesBetweenVotes = 8;
  // Longer than a cycle, so that the other ranks are already waiting, and shorter than any timeout.
  static constexpr std::chrono::milliseconds kLongestSilence{250};

  // All learners get the same answer. A vote is one more message, so busy ones seldom take it.
  bool LearnersWantTurn(common::HorovodGlobalState& state, common::ProcessSet& learners, bool busy) {
    if (busy && ++busy_cycles_ < kBusyCyclesBetweenVotes) {
      return false;
    }
    busy_cycles_ = 0;
    std::vector<long long> wanted{state.process_set_table.Get(0).tensor_queue.HasWork() || state.shut_down ||
                                  Clock::now() - last_turn_ > kLongestSilence};
    learners.controller->CrossRankBitwiseOr(wanted, 1);
    return wanted[0];
  }

  std::atomic<int> wanted_{kUnchanged};
  bool job_has_turn_ = true;
  int busy_cycles_ = 0;
  Clock::time_point last_turn_;
};

inline Turns turns;

// Sleeps for up to `limit`, while this rank has no collective in flight.
inline void Sleep(common::HorovodGlobalState& state, std::chrono::steady_clock::duration limit) {
  wakeup.Sleep(limit, [&] {
    const auto ids = state.process_set_table.Ids();
    return std::any_of(ids.begin(), ids.end(),
                       [&](int id) { return state.process_set_table.Get(id).tensor_queue.HasWork(); });
  });
}

} // namespace horovod::background

extern "C" void horovod_allow_changes_of_process_sets(bool allowed) {
  horovod::background::turns.AllowChangesFromNextCollective(allowed);
}
