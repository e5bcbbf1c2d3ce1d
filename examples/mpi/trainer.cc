// A data-parallel trainer with no framework: a two-layer network learns sin(x) on MPI ranks.
//
//   gradwatch run -- mpirun -np 2 ./mpi_trainer [FAULTY_RANK FAULTY_STEP]
#include <gradwatch/watch.h>
#include <mpi.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

namespace {

using gradwatch::TensorId;
using gradwatch::TensorKind;

constexpr int kSteps = 200;
constexpr int kBatch = 32;
constexpr int kHidden = 16;
constexpr float kLearningRate = 0.05F;

// A watch that fails is worth a line in the log, not the end of the job.
void Note(const gradwatch::Status& status) {
  if (!status.ok()) std::fprintf(stderr, "gradwatch: %s\n", status.message().c_str());
}

gradwatch::Tensor View(const std::vector<float>& values) {
  return {.data = values.data(), .sizes = {static_cast<int64_t>(values.size())}};
}

struct Layer {
  Layer(gradwatch::Watch& watch, const std::string& name, int ranks, std::mt19937& random) {
    for (float& value : weight) value = std::normal_distribution<float>(0, 0.5F)(random);
    const gradwatch::Copies everywhere{.lowest_rank = 0, .count = ranks};
    Note(watch.Register(name, TensorKind::kActivation, &output_id));
    Note(watch.Register(name + ".weight", TensorKind::kLocalGradient, &own_grad_id));
    Note(watch.Register(name + ".weight", TensorKind::kGradient, &grad_id, everywhere));
    Note(watch.Register(name + ".weight", TensorKind::kParameter, &weight_id, everywhere));
  }

  std::vector<float> weight = std::vector<float>(kHidden);
  std::vector<float> grad = std::vector<float>(kHidden);
  TensorId output_id{}, own_grad_id{}, grad_id{}, weight_id{};
};

// Leaves this rank's gradients in the layers, and returns its loss.
float ForwardAndBackward(gradwatch::Watch& watch, Layer& first, Layer& second,
                         const std::vector<float>& x, bool fault) {
  std::vector<float> hidden(kBatch * kHidden);
  for (size_t i = 0; i < hidden.size(); ++i) {
    hidden[i] = std::tanh(x[i / kHidden] * first.weight[i % kHidden]);
  }
  if (fault) hidden[5] = NAN;
  Note(watch.Observe(first.output_id, View(hidden)));

  std::vector<float> y(kBatch);
  for (size_t i = 0; i < hidden.size(); ++i)
    y[i / kHidden] += hidden[i] * second.weight[i % kHidden];
  Note(watch.Observe(second.output_id, View(y)));

  float loss = 0;
  first.grad.assign(kHidden, 0);
  second.grad.assign(kHidden, 0);
  for (int row = 0; row < kBatch; ++row) {
    const float error = y[row] - std::sin(x[row]);
    loss += error * error / kBatch;
    for (int unit = 0; unit < kHidden; ++unit) {
      const float h = hidden[row * kHidden + unit];
      second.grad[unit] += 2 * error * h / kBatch;
      first.grad[unit] += 2 * error * second.weight[unit] * (1 - h * h) * x[row] / kBatch;
    }
  }
  return loss;
}

void Train(gradwatch::Watch& watch, int rank, int ranks, int faulty_step) {
  std::mt19937 random;
  Layer first(watch, "hidden", ranks, random);
  Layer second(watch, "output", ranks, random);
  random.seed(rank);
  for (int step = 0; step < kSteps; ++step) {
    std::vector<float> x(kBatch);
    for (float& value : x) value = std::uniform_real_distribution<float>(-2, 2)(random);
    const float loss = ForwardAndBackward(watch, first, second, x, step == faulty_step);

    gradwatch::StepInput input{.loss = gradwatch::Tensor{.data = &loss}, .step = step};
    for (Layer* layer : {&second, &first}) {
      Note(watch.Observe(layer->own_grad_id, View(layer->grad)));
      MPI_Allreduce(MPI_IN_PLACE, layer->grad.data(), kHidden, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
      input.tensors.push_back({layer->grad_id, View(layer->grad)});
      input.tensors.push_back({layer->weight_id, View(layer->weight)});
    }
    gradwatch::StepResult result;
    Note(watch.EndStep(input));
    Note(watch.Result(&result));

    watch.SetApplied(!result.overflow);
    if (result.overflow) {
      std::printf("rank %d skips step %d\n", rank, step);
      continue;
    }
    for (Layer* layer : {&first, &second}) {
      for (int i = 0; i < kHidden; ++i) layer->weight[i] -= kLearningRate * layer->grad[i] / ranks;
    }
    if (rank == 0 && step % 50 == 0) {
      std::printf("step %3d  loss %.4f  norm %.4f\n", step, loss, result.grad_norm);
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  int threading = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &threading);
  MPI_Comm votes = MPI_COMM_NULL;
  MPI_Comm_dup(MPI_COMM_WORLD, &votes);

  gradwatch::WatchOptions options{.job = "sine"};
  MPI_Comm_rank(votes, &options.rank);
  MPI_Comm_size(votes, &options.world_size);
  options.all_reduce = [votes](double* values, size_t count, void* /*stream*/) {
    return MPI_Allreduce(MPI_IN_PLACE, values, static_cast<int>(count), MPI_DOUBLE, MPI_SUM,
                         votes) == MPI_SUCCESS;
  };
  std::unique_ptr<gradwatch::Watch> watch;
  Note(gradwatch::Watch::Create(options, &watch));
  if (!watch) MPI_Abort(MPI_COMM_WORLD, 1);

  const bool faulty = argc == 3 && std::atoi(argv[1]) == options.rank;
  Train(*watch, options.rank, options.world_size, faulty ? std::atoi(argv[2]) : -1);
  watch->Close();
  MPI_Finalize();
}
