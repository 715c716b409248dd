// Trains on scikit-learn's digits. The same program serves one process, many GPUs and a cluster:
//   autotrainer run --nproc 2 ./distributed digits.txt --fsdp
//   autotrainer sbatch ./distributed --nodes 2 --time 10m -- digits.txt

#include <cstdio>

#include "digits_file.h"

int main(int argc, char** argv) try {
  namespace nn = torch::nn;
  TORCH_CHECK(argc > 1, "usage: distributed DIGITS_FILE [--fsdp]");
  torch::manual_seed(0);
  const auto [train, test] = read_digits(argv[1]);
  const autotrainer::TensorLoader batches(train.data, train.target,
                                          {.batch_size = 32, .shuffle = true});
  const autotrainer::TensorLoader held_out(test.data, test.target, {.batch_size = 64});
  nn::Sequential net(nn::Linear(64, 256), nn::ReLU(), nn::Linear(256, 10));
  torch::optim::AdamW adamw(net->parameters(), 5e-3);

  auto [model, loader, optimizer] = autotrainer::prepare(net, batches, adamw, {.fsdp = argc > 2});

  for (int epoch = 0; epoch < 10; ++epoch) {
    for (auto& batch : loader) {
      optimizer.zero_grad();
      nn::functional::cross_entropy(model->forward(batch.data), batch.target).backward();
      optimizer.step();
    }
    const double accuracy = evaluate(model, held_out, autotrainer::Metric::accuracy);
    if (autotrainer::is_main()) {
      std::printf("epoch %d: test accuracy %.4f\n", epoch, accuracy);
    }
  }
  save0(model, "digits.pt");
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
