// A data-parallel trainer on GPUs, one for each MPI rank, whose loop never waits for the device:
// the update kernel reads the vote's flag itself.
//
//   gradwatch run -- mpirun -np 2 ./nccl_trainer [FAULTY_RANK FAULTY_STEP]
#include <gradwatch/watch.h>
#include <mpi.h>
#include <nccl.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>

namespace {

constexpr int kSteps = 200;
constexpr int kWeights = 1 << 20;
constexpr int kBlock = 256;

// Each rank pulls the weights towards a target of its own.
__global__ void Backward(const float* weight, float* grad, float target, bool fault) {
  const unsigned i = blockIdx.x * kBlock + threadIdx.x;
  grad[i] = fault && i == 7 ? NAN : (weight[i] - target) / kWeights;
}

__global__ void Update(float* weight, const float* grad, const double* overflow) {
  const unsigned i = blockIdx.x * kBlock + threadIdx.x;
  if (*overflow == 0) weight[i] -= 0.01F * kWeights * grad[i];
}

void Require(bool ok, const char* what) {
  if (ok) return;
  std::fprintf(stderr, "%s\n", what);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

void Require(cudaError_t error) { Require(error == cudaSuccess, cudaGetErrorString(error)); }
void Require(ncclResult_t result) { Require(result == ncclSuccess, ncclGetErrorString(result)); }
void Require(const gradwatch::Status& status) { Require(status.ok(), status.message().c_str()); }

}  // namespace

int main(int argc, char** argv) {
  int threading = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &threading);
  gradwatch::WatchOptions options;
  MPI_Comm_rank(MPI_COMM_WORLD, &options.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &options.world_size);
  const int faulty_step = argc == 3 && std::atoi(argv[1]) == options.rank ? std::atoi(argv[2]) : -1;

  int devices = 0;
  Require(cudaGetDeviceCount(&devices));
  options.cuda_device = options.rank % devices;
  Require(cudaSetDevice(options.cuda_device));
  cudaStream_t stream = nullptr;
  Require(cudaStreamCreate(&stream));
  ncclUniqueId id{};
  if (options.rank == 0) Require(ncclGetUniqueId(&id));
  MPI_Bcast(&id, sizeof(id), MPI_BYTE, 0, MPI_COMM_WORLD);
  ncclComm_t comm = nullptr;
  Require(ncclCommInitRank(&comm, options.world_size, id, options.rank));

  options.stream = stream;
  options.nccl_comm = comm;
  std::unique_ptr<gradwatch::Watch> watch;
  Require(gradwatch::Watch::Create(options, &watch));
  gradwatch::TensorId own_id{};
  gradwatch::TensorId grad_id{};
  Require(watch->Register("weight", gradwatch::TensorKind::kLocalGradient, &own_id));
  Require(watch->Register("weight", gradwatch::TensorKind::kGradient, &grad_id,
                          gradwatch::Copies{0, options.world_size}));

  float* weight = nullptr;
  Require(cudaMalloc(&weight, 2 * kWeights * sizeof(float)));
  Require(cudaMemsetAsync(weight, 0, kWeights * sizeof(float), stream));
  float* const grad = weight + kWeights;
  const gradwatch::Tensor view{grad, gradwatch::ElementType::kFloat32, {kWeights}, {}};
  gradwatch::StepInput input;
  input.tensors = {{grad_id, view}};
  input.stream = stream;

  for (int step = 0; step < kSteps; ++step) {
    Backward<<<kWeights / kBlock, kBlock, 0, stream>>>(weight, grad, 1.0F + options.rank,
                                                       step == faulty_step);
    Require(watch->Observe(own_id, view, stream));
    Require(ncclAllReduce(grad, grad, kWeights, ncclFloat32, ncclAvg, comm, stream));
    input.step = step;
    Require(watch->EndStep(input));
    Update<<<kWeights / kBlock, kBlock, 0, stream>>>(weight, grad, watch->overflow_on_device());
  }
  gradwatch::StepResult result;
  Require(watch->Result(&result));
  std::printf("rank %d ends with a norm of %g\n", options.rank, result.grad_norm);
  watch->Close();
  Require(ncclCommDestroy(comm));
  MPI_Finalize();
}
