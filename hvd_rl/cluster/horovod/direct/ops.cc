// The direct sum, as a TensorFlow op, as an XLA custom call, and as C functions for hvd_rl/cluster/direct.py.
//
// Every rank sums the same tensors in the same order, so unlike Horovod's allreduce this negotiates nothing, and
// runs on the thread that calls it.

#include <chrono>
#include <cstring>
#include <iterator>
#include <mutex>
#include <sstream>

#include "host.h"
#include "ring.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/platform/denormal.h"
#include "xla/service/custom_call_status.h"
#include "xla/service/custom_call_target_registry.h"

namespace horovod::direct {
namespace {

struct Job {
  std::mutex busy; // held during an exchange
  std::mutex ring_mutex;
  std::unique_ptr<Host> host; // null for a host's only rank
  std::unique_ptr<Ring> ring; // only on the first rank of a host, in a job with several hosts
  bool has_several_hosts = false;
  std::atomic<bool> stopped{false};
  std::string failure; // once there is one, every exchange fails
  std::atomic<int64_t> nanoseconds{0};
};

Job& job = *new Job; // never destroyed, since other threads may use it while the process exits

// Returns null, or why `work` or any earlier exchange has failed.
template <typename Work> const char* Exchange(Work work) {
  std::lock_guard<std::mutex> lock(job.busy);
  try {
    if (job.failure.empty()) {
      work();
    }
  } catch (const std::exception& error) {
    job.failure = job.host ? job.host->Fail(error.what()) : error.what();
  }
  return job.failure.empty() ? nullptr : job.failure.c_str();
}

template <typename T> void Sum(const T* input, T* output, size_t count) {
  if (job.host) {
    job.host->Sum(input, output, count);
  } else {
    std::copy_n(input, count, output);
  }
  if (job.ring) {
    job.ring->Sum(output, count);
  }
  if (job.host && job.has_several_hosts) { // the first rank hands the job's sum to the others
    std::vector<size_t> starts(job.host->size() + 1, count * sizeof(T));
    starts[0] = 0;
    job.host->Gather(reinterpret_cast<char*>(output), reinterpret_cast<char*>(output), starts);
  }
}

// `request` is one of:
//   sum ELEMENT_BYTES COUNT   the sum over the job
//   scatter START...          each rank's part of the sum of floats over the host
//   gather START...           the bytes of the host's ranks, joined
const char* Run(const std::string& request, const void* input, void* output) {
  const auto began = std::chrono::steady_clock::now();
  tsl::port::ScopedDontFlushDenormal exact; // as on Horovod's thread; TensorFlow's threads round these to zero
  std::istringstream words(request);
  std::string operation;
  words >> operation;
  const std::vector<size_t> numbers{std::istream_iterator<size_t>(words), {}};
  const char* failure = Exchange([&] {
    if (operation == "gather") {
      job.host->Gather(static_cast<const char*>(input), static_cast<char*>(output), numbers);
    } else if (operation == "scatter") {
      job.host->SumPart(static_cast<const float*>(input), static_cast<float*>(output), numbers);
    } else if (numbers[0] == sizeof(float)) {
      Sum(static_cast<const float*>(input), static_cast<float*>(output), numbers[1]);
    } else {
      Sum(static_cast<const double*>(input), static_cast<double*>(output), numbers[1]);
    }
  });
  job.nanoseconds += std::chrono::nanoseconds(std::chrono::steady_clock::now() - began).count();
  return failure;
}

// The second input is never read. It comes from the previous exchange, which makes this one wait for that.
void CustomCall(void* output, const void** inputs, const char* request, size_t length, XlaCustomCallStatus* status) {
  if (const char* failure = Run({request, length}, inputs[0], output)) {
    XlaCustomCallStatusSetFailure(status, failure, std::strlen(failure));
  }
}

XLA_REGISTER_CUSTOM_CALL_TARGET_WITH_SYM("horovod_direct", CustomCall, "Host");

class DirectOp : public tensorflow::OpKernel {
public:
  explicit DirectOp(tensorflow::OpKernelConstruction* context) : OpKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("request", &request_));
    OP_REQUIRES_OK(context, context->GetAttr("shape", &shape_));
  }

  void Compute(tensorflow::OpKernelContext* context) override {
    tensorflow::Tensor* output;
    OP_REQUIRES_OK(context, context->allocate_output(0, shape_, &output));
    if (const char* failure = Run(request_, context->input(0).data(), output->data())) {
      context->SetStatus(absl::UnknownError(failure));
    }
  }

private:
  std::string request_;
  tensorflow::TensorShape shape_;
};

REGISTER_OP("HorovodDirect")
    .Attr("T: {float32, float64}")
    .Attr("request: string")
    .Attr("shape: shape")
    .Input("tensor: T")
    .Input("previous: float32")
    .Output("result: T")
    .SetIsStateful();
REGISTER_KERNEL_BUILDER(Name("HorovodDirect").Device(tensorflow::DEVICE_CPU), DirectOp);

} // namespace

// Those that return text return null when all went well.
extern "C" {

size_t horovod_direct_shared_bytes(int host_size) { return Host::Bytes(host_size); }

const char* horovod_direct_join_host(int file, const int* ranks, int size, int index, double timeout_seconds) {
  return Exchange([&] {
    job.host = std::make_unique<Host>(file, std::vector(ranks, ranks + size), index, timeout_seconds, job.stopped);
  });
}

const char* horovod_direct_join_hosts(const int* leaders, int hosts, int rank) {
  return Exchange([&] {
    auto ring = Ring::Connect({leaders, leaders + hosts}, rank, job.stopped);
    std::lock_guard<std::mutex> lock(job.ring_mutex);
    job.ring = std::move(ring);
    job.has_several_hosts = true;
  });
}

const char* horovod_direct_gather(const char* input, char* output, const size_t* starts) {
  return Exchange([&] { job.host->Gather(input, output, {starts, starts + job.host->size() + 1}); });
}

double horovod_direct_seconds() { return job.nanoseconds * 1e-9; }

// Horovod's thread calls this as it ends, which it does when it loses a rank. It then shuts MPI down.
void horovod_direct_stop() {
  job.stopped = true;
  {
    std::lock_guard<std::mutex> lock(job.ring_mutex);
    if (!job.ring) {
      return;
    }
    job.ring->Interrupt();
  }
  Exchange([] { throw std::runtime_error("Another rank died or stopped answering."); });
}

const char* horovod_direct_failure() {
  return Exchange([] {});
}

} // extern "C"

} // namespace horovod::direct
