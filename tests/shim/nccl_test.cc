// The C++ interface on a GPU, against doubles of CUDA and NCCL and a real daemon.
#include <nccl.h>

#include <cmath>

#include "gradwatch/watch.h"
#include "kernels/ballot.h"
#include "tests/catch.h"
#include "tests/daemon/live_daemon.h"
#include "tests/kernels/cuda/runtime_double.h"

// A job of two ranks. This process is rank 0, and `peer` is what the other adds to each vote.
struct ncclComm {
  ncclComm* parent = nullptr;
  int polls_until_split = 0;
  ncclResult_t async_error = ncclSuccess;
  int all_reduces = 0;
  double peer[gradwatch::kVoteSize] = {1};
  std::unique_ptr<ncclComm> child;
};

extern "C" {

const char* ncclGetErrorString(ncclResult_t /*result*/) { return "remote process exited"; }

ncclResult_t ncclCommSplit(ncclComm_t comm, int /*color*/, int /*key*/, ncclComm_t* child,
                           ncclConfig_t* config) {
  if (config->blocking != 1) return ncclInvalidUsage;
  comm->child = std::make_unique<ncclComm>(ncclComm{.parent = comm});
  *child = comm->child.get();
  return comm->polls_until_split > 0 ? ncclInProgress : ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  *error = comm->polls_until_split-- > 0 ? ncclInProgress : comm->async_error;
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
  const bool ready = comm->parent != nullptr && comm->parent->polls_until_split <= 0;
  if (!ready || from != to || type != ncclFloat64 || operation != ncclSum) return ncclInvalidUsage;
  ++comm->all_reduces;
  gradwatch::testing::Enqueue(stream, [=] {
    if (count != gradwatch::kVoteSize) return;
    for (size_t i = 0; i < count; ++i) static_cast<double*>(to)[i] += comm->peer[i];
  });
  return ncclSuccess;
}
}

namespace gradwatch::testing {
namespace {

struct Job {
  explicit Job(int device = 0, int polls_until_split = 0) {
    comm.polls_until_split = polls_until_split;
    REQUIRE_OK(Watch::Create({.job = "gpu",
                              .address = daemon.address.ToString(),
                              .world_size = 2,
                              .cuda_device = device,
                              .stream = stream,
                              .nccl_comm = &comm},
                             &watch));
    TensorId id{};
    REQUIRE_OK(watch->Register("w", TensorKind::kGradient, &id));
    REQUIRE_OK(watch->Register("layer", TensorKind::kActivation, &activation));
    input = {.tensors = {{id, {.data = &gradient}}}, .stream = stream};
  }

  ~Job() { RunAll(); }

  StepResult Result() const {
    StepResult result;
    REQUIRE_OK(watch->Result(&result));
    return result;
  }

  LiveDaemon daemon;
  ncclComm comm;
  cudaStream_t stream = NewStream();
  float gradient = 0;
  TensorId activation{};
  StepInput input;
  std::unique_ptr<Watch> watch;
};

TEST_CASE("the vote is one all-reduce on a split communicator, in stream order", "[nccl]") {
  Job job(0, GENERATE(0, 3));
  ncclComm& votes = *job.comm.child;
  votes.peer[kSquaredNorm] = 16;
  for (int step = 0; step < 2; ++step) {
    Enqueue(job.stream, [&] { job.gradient = 3; });
    TakeCounts();
    votes.all_reduces = 0;
    REQUIRE_OK(job.watch->EndStep(job.input));
  }
  REQUIRE((TakeCounts() == CallCounts{.launches = 3, .copies_to_host = 1}));
  REQUIRE(votes.all_reduces == 1);
  REQUIRE(job.gradient == 0);  // Nothing has waited for the stream.
  REQUIRE(job.Result().grad_norm == 5);

  votes.peer[kBadGradient] = 1;
  REQUIRE_OK(job.watch->EndStep(job.input));
  double flag = 0;
  Enqueue(job.stream, [&] { flag = *job.watch->overflow_on_device(); });
  REQUIRE(job.Result().overflow);
  REQUIRE(flag == 1);
}

TEST_CASE("an asynchronous error comes back as a status, and nothing more is enqueued", "[nccl]") {
  Job job;
  job.comm.child->async_error = ncclRemoteError;
  job.comm.child->all_reduces = 0;
  for (int step = 0; step < 2; ++step) {
    const Status status = job.watch->EndStep(job.input);
    REQUIRE(status.code() == Status::Code::kUnavailable);
    REQUIRE(status.message() == "an earlier vote failed: remote process exited");
  }
  StepResult result;
  REQUIRE_FALSE(job.watch->Result(&result).ok());
  REQUIRE(job.comm.child->all_reduces == 0);
}

TEST_CASE("a device that fails its self-check still votes", "[nccl]") {
  Job job(kBrokenDevice);
  job.comm.child->peer[kBadGradient] = 1;
  REQUIRE_OK(job.watch->EndStep(job.input));
  REQUIRE(job.Result().overflow);
}

TEST_CASE("replays of a captured step reach the daemon as steps of their own", "[nccl]") {
  Job job;
  job.input.step = 100;
  const Graph graph = Capture(job.stream, [&] {
    Enqueue(job.stream, [&] { job.gradient = job.gradient == 2 ? NAN : job.gradient + 1; });
    REQUIRE_OK(job.watch->Observe(job.activation, {.data = &job.gradient}, job.stream));
    REQUIRE_OK(job.watch->EndStep(job.input));
  });
  for (int i = 0; i < 3; ++i) Replay(graph, job.stream);
  Run(job.stream);
  job.watch->Close();
  job.daemon.node->Flush(0);

  const Stored stored(job.daemon.folder.path());
  REQUIRE(stored.steps.size() == 3);
  REQUIRE(stored.steps[1].step == 101);
  REQUIRE(stored.steps[1].grad_norm.value() == 2);
  REQUIRE(stored.incidents.at(0).first.step == 102);
  REQUIRE(stored.incidents.at(0).origin.tensor == "layer");
}

TEST_CASE("a checkpoint between replays is of the step that the device has reached", "[nccl]") {
  Job job;
  job.input.step = 100;
  const Graph graph = Capture(job.stream, [&] { REQUIRE_OK(job.watch->EndStep(job.input)); });
  for (int i = 0; i < 3; ++i) Replay(graph, job.stream);
  REQUIRE_OK(job.watch->Checkpoint("/saved", {}, job.stream));
  job.watch->Close();
  job.daemon.node->Flush(0);

  const Stored stored(job.daemon.folder.path());
  REQUIRE(stored.history.saves().at(0).step == 102);
}

TEST_CASE("a graph of the passes alone reports with the eager step that follows it", "[nccl]") {
  Job job;
  TensorId later{};
  REQUIRE_OK(job.watch->Register("later", TensorKind::kActivation, &later));
  float value = 0;
  const Graph graph = Capture(job.stream, [&] {
    Enqueue(job.stream, [&] { job.gradient = value = value == 2 ? NAN : value + 1; });
    REQUIRE_OK(job.watch->Observe(job.activation, {.data = &value}, job.stream));
  });
  // The eager observation is asked for after the replay, though its row comes first.
  for (const int replays : {2, 0, 1}) {
    for (int i = 0; i < replays; ++i) Replay(graph, job.stream);
    REQUIRE_OK(job.watch->Observe(later, {.data = &value}, job.stream));
    REQUIRE_OK(job.watch->EndStep(job.input));
  }
  Run(job.stream);
  job.watch->Close();
  job.daemon.node->Flush(0);

  const Stored stored(job.daemon.folder.path());
  const auto count_at = [&](int64_t step) {
    int64_t count = 0;
    const auto recorded = stored.history.Recorded(step).value();
    for (const auto& tensor : recorded.tensors) count += tensor.summary.count;
    return count;
  };
  REQUIRE(count_at(0) == 2 + 2);  // With the eager observation and the gradient.
  REQUIRE(count_at(1) == 2);
  REQUIRE(stored.incidents.at(0).first.step == 2);
  REQUIRE(stored.incidents.at(0).origin.tensor == "layer");
}

TEST_CASE("a rank whose driver is too old still joins the job, and votes", "[nccl]") {
  const Failure failure(cudaErrorInsufficientDriver);
  Job job(5);  // A device that no test has checked.
  job.comm.child->peer[kBadGradient] = 1;
  TakeCounts();
  REQUIRE_OK(job.watch->EndStep(job.input));
  REQUIRE(job.Result().overflow);
  REQUIRE(TakeCounts().launches == 0);
}

TEST_CASE("an 8B model's steps allocate nothing, with its weights and state too", "[nccl]") {
  Job job;
  // Llama 3 8B: 32 blocks, two embeddings and a norm.
  std::vector<int64_t> sizes = {128256L * 4096, 128256L * 4096, 4096};
  for (int block = 0; block < 32; ++block) {
    for (const int64_t rows : {4096, 1024, 1024, 4096, 14336, 14336, 14336, 1, 1}) {
      sizes.push_back(rows * 4096);
    }
  }
  job.input.tensors.clear();
  for (const TensorKind kind : {TensorKind::kGradient, TensorKind::kParameter,
                                TensorKind::kOptimizerState, TensorKind::kOptimizerState}) {
    const bool wide = kind == TensorKind::kOptimizerState;
    for (const int64_t size : sizes) {
      TensorId id{};
      REQUIRE_OK(job.watch->Register(std::to_string(job.input.tensors.size()), kind, &id));
      const ElementType type = wide ? ElementType::kFloat32 : ElementType::kBFloat16;
      job.input.tensors.push_back({id, {.data = &job.gradient, .type = type, .sizes = {size}}});
    }
  }
  gradwatch_double_set_pace(Pace::kCountOnly);
  TakeCounts();
  for (int step = 0; step <= 200; ++step) {
    const Tensor activation{.data = &job.gradient, .sizes = {int64_t{1} << (step % 32)}};
    REQUIRE_OK(job.watch->Observe(job.activation, activation, job.stream));
    REQUIRE_OK(job.watch->EndStep(job.input));
  }
  const CallCounts counts = TakeCounts();
  gradwatch_double_set_pace(Pace::kLate);
  REQUIRE(counts.allocations == 0);
  REQUIRE(counts.syncs == 0);
  REQUIRE(counts.launches <= 201 * 5 + 3 * 3);  // Steps 0, 100 and 200 read 96 GB.
}

}  // namespace
}  // namespace gradwatch::testing
