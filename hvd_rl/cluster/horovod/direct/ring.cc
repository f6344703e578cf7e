#include "ring.h"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>

#include "../../common/gloo/gloo_context.h"
#include "../../common/operations.h"
#include "../../common/utils/env_parser.h"
#include "gloo/common/error.h"
#include "gloo/transport/tcp/device.h"
#include "gloo/transport/unbound_buffer.h"
#include "host.h"

namespace horovod::common { // defined in gloo_context.cc, and in no header
std::chrono::milliseconds GetTimeoutFromEnv();
std::shared_ptr<gloo::Context> Rendezvous(const std::string& prefix, const char* address, int port, int rank,
                                          int size, std::shared_ptr<gloo::transport::Device>& device,
                                          std::chrono::milliseconds timeout);
} // namespace horovod::common

namespace horovod::direct {
namespace {

using namespace std::chrono_literals;

// Up to this size two hosts swap whole arrays, since a second message would cost more than the additions it saves.
constexpr size_t kSwapBytes = 1 << 20;

std::runtime_error LostHost() { return std::runtime_error("A rank on another host died or stopped answering."); }

class GlooRing : public Ring {
public:
  GlooRing(int index, int size, const std::atomic<bool>& stopped) : Ring(index, size), stopped_(stopped) {
    gloo::transport::tcp::attr interface;
    interface.iface = common::ParseGlooIface();
    interface.ai_family = AF_UNSPEC;
    auto device = gloo::transport::tcp::CreateDevice(interface);
    context_ = common::Rendezvous("direct", std::getenv(HOROVOD_GLOO_RENDEZVOUS_ADDR),
                                  common::GetIntEnvOrDefault(HOROVOD_GLOO_RENDEZVOUS_PORT, -1), index, size, device,
                                  common::GetTimeoutFromEnv());
  }

  void Interrupt() override {
    std::lock_guard<std::mutex> lock(mutex_);
    if (outgoing_) {
      outgoing_->abortWaitSend();
      incoming_->abortWaitRecv();
    }
  }

private:
  void Pass(void* sent, size_t sent_bytes, void* received, size_t received_bytes) override {
    // A late host is no fault. Horovod's thread, which hears from every rank all the time, finds the lost ones.
    constexpr auto kNoLimit = 24h * 365;
    Use(context_->createUnboundBuffer(sent, sent_bytes), context_->createUnboundBuffer(received, received_bytes));
    bool passed = false;
    try {
      // Gloo pairs messages by their tag, so hosts that disagree about a size never mix their numbers.
      incoming_->recv(previous(), received_bytes, 0, received_bytes);
      outgoing_->send(next(), sent_bytes, 0, sent_bytes);
      passed = !stopped_ && incoming_->waitRecv(kNoLimit) && outgoing_->waitSend(kNoLimit);
    } catch (const gloo::Exception&) {
    }
    if (!passed) {
      context_->closeConnections();
    }
    Use(nullptr, nullptr);
    if (!passed) {
      throw LostHost();
    }
  }

  using Buffer = std::unique_ptr<gloo::transport::UnboundBuffer>;

  void Use(Buffer outgoing, Buffer incoming) {
    std::lock_guard<std::mutex> lock(mutex_);
    outgoing_ = std::move(outgoing);
    incoming_ = std::move(incoming);
  }

  const std::atomic<bool>& stopped_;
  std::shared_ptr<gloo::Context> context_;
  std::mutex mutex_;
  Buffer outgoing_, incoming_;
};

#if HAVE_MPI
class MpiRing : public Ring {
public:
  MpiRing(int index, int size, MPI_Comm communicator, const std::atomic<bool>& stopped)
      : Ring(index, size), communicator_(communicator), stopped_(stopped) {}

private:
  void Pass(void* sent, size_t sent_bytes, void* received, size_t received_bytes) override {
    // Arrays hold floats or doubles, and MPI counts in 31 bits.
    MPI_Request requests[2];
    MPI_Irecv(received, received_bytes / sizeof(float), MPI_FLOAT, previous(), 0, communicator_, &requests[0]);
    MPI_Isend(sent, sent_bytes / sizeof(float), MPI_FLOAT, next(), 0, communicator_, &requests[1]);
    const auto began = std::chrono::steady_clock::now();
    int done = 0;
    while (MPI_Testall(2, requests, &done, MPI_STATUSES_IGNORE) == MPI_SUCCESS && !done && !stopped_) {
      if (std::chrono::steady_clock::now() - began < 100ms) {
        sched_yield();
      } else {
        std::this_thread::sleep_for(50us);
      }
    }
    if (!done) {
      throw LostHost();
    }
  }

  const MPI_Comm communicator_;
  const std::atomic<bool>& stopped_;
};
#endif

} // namespace

std::unique_ptr<Ring> Ring::Connect(const std::vector<int>& leaders, int rank, const std::atomic<bool>& stopped) {
  const int size = leaders.size(), index = std::find(leaders.begin(), leaders.end(), rank) - leaders.begin();
  const bool leads = index < size;
#if HAVE_MPI
  if (common::horovod_mpi_enabled()) {
    MPI_Comm communicator;
    MPI_Comm_split(MPI_COMM_WORLD, leads ? 0 : MPI_UNDEFINED, index, &communicator);
    return leads ? std::make_unique<MpiRing>(index, size, communicator, stopped) : nullptr;
  }
#endif
  return leads ? std::make_unique<GlooRing>(index, size, stopped) : nullptr;
}

template <typename T> void Ring::Sum(T* values, size_t count) {
  const auto pass_and_add = [&](T* sent, size_t sent_count, T* target, size_t target_count) {
    received_.resize(std::max(received_.size(), target_count * sizeof(T) / sizeof(double) + 1));
    T* received = reinterpret_cast<T*>(received_.data());
    Pass(sent, sent_count * sizeof(T), received, target_count * sizeof(T));
    std::transform(target, target + target_count, received, target, std::plus<T>());
  };
  if (size_ == 2 && count * sizeof(T) <= kSwapBytes) { // a + b has the bits of b + a
    pass_and_add(values, count, values, count);
    return;
  }
  // Each part goes round the ring once to be added up, and once more to reach every host.
  const auto part = [&](int back) { return (index_ + 2 * size_ - back) % size_; };
  const auto start = [&](int back) { return values + PartStart(count, size_, part(back)); };
  const auto length = [&](int back) -> size_t { return values + PartStart(count, size_, part(back) + 1) - start(back); };
  for (int step = 0; step < size_ - 1; ++step) {
    pass_and_add(start(step), length(step), start(step + 1), length(step + 1));
  }
  for (int step = size_ - 1; step < 2 * (size_ - 1); ++step) {
    Pass(start(step), length(step) * sizeof(T), start(step + 1), length(step + 1) * sizeof(T));
  }
}

template void Ring::Sum(float*, size_t);
template void Ring::Sum(double*, size_t);

} // namespace horovod::direct
