#include "host.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <cstring>
#include <stdexcept>
#include <system_error>
#include <thread>

namespace horovod::direct {
namespace {

using namespace std::chrono_literals;

constexpr size_t kSlotBytes = 256 << 10; // small enough to stay in a core's cache
// A rank that waits first offers its core to others, such as its actors, and then sleeps. Waking takes longer.
constexpr auto kYieldingTime = 1ms;
constexpr auto kTick = 100ms; // between heartbeats, and between a sleeping rank's looks at its peers
constexpr int kSuspectTicks = 20;

// Each rank locks its own byte of the file. The kernel lifts the lock when the process ends, however it does.
struct flock LockOf(int index) {
  struct flock lock = {};
  lock.l_type = F_WRLCK;
  lock.l_start = index;
  lock.l_len = 1;
  return lock;
}

size_t LongestPart(const std::vector<size_t>& starts) {
  size_t longest = 0;
  for (size_t part = 0; part + 1 < starts.size(); ++part) {
    longest = std::max(longest, starts[part + 1] - starts[part]);
  }
  return longest;
}

// The length of a part's next piece, once `done` elements of it have passed.
size_t PieceLength(const std::vector<size_t>& starts, int part, size_t done, size_t most) {
  const size_t length = starts[part + 1] - starts[part];
  return done < length ? std::min(most, length - done) : 0;
}

uint64_t Signature(size_t count, size_t element_bytes) { return count * 16 + element_bytes; }

} // namespace

struct alignas(64) Host::Header {
  std::atomic<uint32_t> arrivals; // of all ranks at all meetings so far; it may wrap around
  std::atomic<uint32_t> sleepers;
  std::atomic<bool> failure_claimed, failure_written;
  char failure[256];
};

struct Host::Member {
  alignas(64) std::atomic<uint64_t> heartbeats;
  alignas(64) uint64_t signatures[2]; // what the rank believes each slot to be a piece of
  alignas(64) char slots[2][kSlotBytes];
};

size_t Host::Bytes(int size) { return sizeof(Header) + size * sizeof(Member); }

Host::Host(int file, std::vector<int> ranks, int index, double timeout_seconds, const std::atomic<bool>& stopped)
    : file_(file), ranks_(std::move(ranks)), index_(index), timeout_seconds_(timeout_seconds), stopped_(stopped) {
  struct flock lock = LockOf(index);
  if (fcntl(file, F_SETLK, &lock) != 0) {
    throw std::system_error(errno, std::generic_category(), "locking the shared memory");
  }
  void* memory = mmap(nullptr, Bytes(size()), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (memory == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category(), "mapping the shared memory");
  }
  madvise(memory, Bytes(size()), MADV_DONTFORK);
  header_ = static_cast<Header*>(memory);
  members_ = reinterpret_cast<Member*>(header_ + 1);
  // The heartbeat tells a frozen rank from one that is only late. The memory stays mapped until the process ends.
  std::thread([&heartbeats = members_[index].heartbeats] {
    for (;; std::this_thread::sleep_for(kTick)) {
      ++heartbeats;
    }
  }).detach();
}

char* Host::SlotToWrite() const { return members_[index_].slots[(meetings_ + 1) % 2]; }

const char* Host::SlotToRead(int index) const { return members_[index].slots[meetings_ % 2]; }

// Each rank adds one part of the array, and then all gather the parts.
template <typename T> void Host::Sum(const T* input, T* output, size_t count) {
  std::vector<size_t> starts, byte_starts;
  for (int part = 0; part <= size(); ++part) {
    starts.push_back(PartStart(count, size(), part));
    byte_starts.push_back(starts.back() * sizeof(T));
  }
  T* own_part = output + starts[index_];
  SumPart(input, own_part, starts);
  Gather(reinterpret_cast<char*>(own_part), reinterpret_cast<char*>(output), byte_starts);
}

template <typename T> void Host::SumPart(const T* input, T* output, const std::vector<size_t>& starts) {
  const size_t piece = kSlotBytes / sizeof(T) / size(); // of each part, at one meeting
  for (size_t done = 0; done < LongestPart(starts); done += piece) {
    T* slot = reinterpret_cast<T*>(SlotToWrite());
    for (int rank = 0; rank < size(); ++rank) {
      if (rank != index_) {
        std::copy_n(input + starts[rank] + done, PieceLength(starts, rank, done, piece), slot + rank * piece);
      }
    }
    Meet(Signature(starts.back(), sizeof(T)));
    const auto term = [&](int rank) {
      const T* theirs = reinterpret_cast<const T*>(SlotToRead(rank)) + index_ * piece;
      return rank == index_ ? input + starts[index_] + done : theirs;
    };
    const size_t length = PieceLength(starts, index_, done, piece);
    const T* partial = term(0);
    for (int rank = 1; rank < size(); ++rank) {
      std::transform(partial, partial + length, term(rank), output + done, std::plus<T>());
      partial = output + done;
    }
  }
}

template void Host::Sum(const float*, float*, size_t);
template void Host::Sum(const double*, double*, size_t);
template void Host::SumPart(const float*, float*, const std::vector<size_t>&);

void Host::Gather(const char* input, char* output, const std::vector<size_t>& starts) {
  const bool in_place = input == output + starts[index_];
  for (size_t done = 0; done < LongestPart(starts); done += kSlotBytes) {
    std::copy_n(input + done, PieceLength(starts, index_, done, kSlotBytes), SlotToWrite());
    Meet(Signature(starts.back(), 1));
    for (int rank = 0; rank < size(); ++rank) {
      if (rank != index_ || !in_place) {
        std::copy_n(SlotToRead(rank), PieceLength(starts, rank, done, kSlotBytes), output + starts[rank] + done);
      }
    }
  }
}

// Returns once every rank has written its slot. Ranks that are out of step fail, and never mix their numbers.
void Host::Meet(uint64_t signature) {
  const int turn = ++meetings_ % 2;
  const uint32_t goal = meetings_ * size();
  members_[index_].signatures[turn] = signature;
  if (++header_->arrivals == goal && header_->sleepers > 0) {
    syscall(SYS_futex, &header_->arrivals, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }
  const auto began = std::chrono::steady_clock::now();
  while (!HaveArrived(goal) && std::chrono::steady_clock::now() - began < kYieldingTime) {
    sched_yield();
  }
  if (!HaveArrived(goal)) {
    Sleep(goal);
  }
  for (int rank = 0; rank < size(); ++rank) {
    if (members_[rank].signatures[turn] != signature) {
      throw std::runtime_error("Ranks " + std::to_string(ranks_[index_]) + " and " + std::to_string(ranks_[rank]) +
                               " are out of step: they exchange arrays of different sizes.");
    }
  }
}

bool Host::HaveArrived(uint32_t goal) const { return static_cast<int32_t>(header_->arrivals - goal) >= 0; }

void Host::Sleep(uint32_t goal) {
  // Silence is counted in ticks and not timed, so that a job that is suspended as a whole loses nobody.
  std::vector<uint64_t> heartbeats(size());
  std::vector<int> silent_ticks(size());
  const timespec tick = {0, std::chrono::nanoseconds(kTick).count()};
  while (true) {
    ++header_->sleepers;
    const uint32_t seen = header_->arrivals;
    const bool timed_out = !HaveArrived(goal) &&
                           syscall(SYS_futex, &header_->arrivals, FUTEX_WAIT, seen, &tick, nullptr, 0) != 0 &&
                           errno == ETIMEDOUT;
    --header_->sleepers;
    const std::string loss = timed_out ? FindLostPeer(heartbeats, silent_ticks) : "";
    if (HaveArrived(goal)) { // a peer may have done its part and then ended
      return;
    }
    if (!loss.empty()) {
      throw std::runtime_error(loss);
    }
  }
}

std::string Host::FindLostPeer(std::vector<uint64_t>& heartbeats, std::vector<int>& silent_ticks) const {
  if (header_->failure_written) {
    return header_->failure;
  }
  // Horovod stops when it misses any rank of the job, which may be before we have waited as long.
  const bool stopped = stopped_;
  const double patience = stopped ? kSuspectTicks : timeout_seconds_ * (1s / kTick);
  bool all_beat = true;
  for (int rank = 0; rank < size(); ++rank) {
    if (rank == index_) {
      continue;
    }
    const std::string name = "Rank " + std::to_string(ranks_[rank]);
    struct flock lock = LockOf(rank);
    if (fcntl(file_, F_GETLK, &lock) == 0 && lock.l_type == F_UNLCK) {
      return name + " died. If it was killed, the host may have run out of memory.";
    }
    const uint64_t count = members_[rank].heartbeats;
    const bool first_look = heartbeats[rank] == 0;
    silent_ticks[rank] = count == heartbeats[rank] ? silent_ticks[rank] + 1 : 0;
    heartbeats[rank] = count;
    if (silent_ticks[rank] >= patience) {
      return name + " stopped answering: it is frozen.";
    }
    all_beat = all_beat && !first_look && silent_ticks[rank] < kSuspectTicks / 4;
  }
  return stopped && all_beat ? "Another rank died or stopped answering." : "";
}

std::string Host::Fail(const std::string& cause) {
  if (!header_->failure_claimed.exchange(true)) {
    cause.copy(header_->failure, sizeof(header_->failure) - 1);
    header_->failure_written = true;
  }
  return header_->failure_written ? header_->failure : cause;
}

} // namespace horovod::direct
