// The ring that joins hosts, through the first rank of each. It has Gloo connections or an MPI communicator of its
// own, so it never meets Horovod's background thread, and negotiates nothing.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <vector>

namespace horovod::direct {

class Ring {
public:
  // `leaders` has the first rank of each host. All ranks call this, and those that lead no host get null.
  // A wait ends with an exception once a connection breaks, or `stopped` is set and Interrupt is called.
  static std::unique_ptr<Ring> Connect(const std::vector<int>& leaders, int rank, const std::atomic<bool>& stopped);
  virtual ~Ring() = default;

  // Adds the hosts' arrays in place, in a fixed order and with the same bits on every host.
  template <typename T> void Sum(T* values, size_t count);

  // Wakes the thread that waits for another host.
  virtual void Interrupt() {}

protected:
  Ring(int index, int size) : index_(index), size_(size) {}

  // Sends to the next host while it receives from the previous one.
  virtual void Pass(void* sent, size_t sent_bytes, void* received, size_t received_bytes) = 0;
  int next() const { return (index_ + 1) % size_; }
  int previous() const { return (index_ + size_ - 1) % size_; }

private:
  const int index_, size_;
  std::vector<double> received_;
};

} // namespace horovod::direct
