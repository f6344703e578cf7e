// The ranks of one host, which meet in shared memory.
//
// Every exchange has the same three steps: a rank writes into its own slot, waits until all have done so, and reads
// the others' slots. Each rank has two slots and uses them in turn, so it can write the next piece while a slower
// rank still reads the last one. Arrays of any length pass through the slots piece by piece.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace horovod::direct {

// Where part `index` begins when `count` elements are cut into `parts` nearly equal ones.
inline size_t PartStart(size_t count, size_t parts, size_t index) { return count * index / parts; }

class Host {
public:
  // The size that the shared file needs.
  static size_t Bytes(int size);

  // `file` is shared with the job's `ranks` on this host and holds zeros. This process is ranks[index].
  // A wait ends with an exception once a peer is dead, or silent for `timeout_seconds`, or `stopped` is set.
  Host(int file, std::vector<int> ranks, int index, double timeout_seconds, const std::atomic<bool>& stopped);

  int size() const { return static_cast<int>(ranks_.size()); }
  int index() const { return index_; }

  // Adds the ranks' arrays in the order of the ranks. Each element is added once, so all get the same bits.
  template <typename T> void Sum(const T* input, T* output, size_t count);

  // As Sum, but rank r gets only the elements from starts[r] to starts[r + 1].
  template <typename T> void SumPart(const T* input, T* output, const std::vector<size_t>& starts);

  // Rank r gives the bytes from starts[r] to starts[r + 1] of everyone's output. `input` may lie there already.
  void Gather(const char* input, char* output, const std::vector<size_t>& starts);

  // Tells the host's other ranks why the job cannot go on. Returns the first cause that any of them has given.
  std::string Fail(const std::string& cause);

private:
  struct Header;
  struct Member;

  char* SlotToWrite() const;
  const char* SlotToRead(int index) const;
  void Meet(uint64_t signature);
  void Sleep(uint32_t goal);
  bool HaveArrived(uint32_t goal) const;
  std::string FindLostPeer(std::vector<uint64_t>& heartbeats, std::vector<int>& silent_ticks) const;

  const int file_;
  const std::vector<int> ranks_;
  const int index_;
  const double timeout_seconds_;
  const std::atomic<bool>& stopped_;
  Header* header_;
  Member* members_;
  uint32_t meetings_ = 0;
};

} // namespace horovod::direct
