// Runs AOTInductor packages. As operators these release the GIL, which PyTorch's Python runner does not, and
// the hundreds of weights cross from Python once instead of at every step.
//
// Like a package, and unlike the kernels, this is built for one release of PyTorch, on the machine that uses it.

#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/library.h>

#include "../../kernels/cpu/csrc/registry.h"

namespace lockstep {
namespace {

struct Package {
  Package(const std::string& path, std::vector<at::Tensor> bound)
      : loader(path, "model", /*run_single_threaded=*/true), bound(std::move(bound)) {}

  torch::inductor::AOTIModelPackageLoader loader;
  const std::vector<at::Tensor> bound;  // The first inputs of every run.
};

int64_t open_package(std::string path, std::vector<at::Tensor> bound) {
  return Registry<Package>::all().open(std::make_shared<Package>(path, std::move(bound)));
}

// Returns no more than the first `outputs` results.
std::vector<at::Tensor> run_package(int64_t number, at::TensorList inputs, int64_t outputs) {
  const auto package = Registry<Package>::all().find(number);
  std::vector<at::Tensor> all;
  all.reserve(package->bound.size() + inputs.size());
  all.insert(all.end(), package->bound.begin(), package->bound.end());
  all.insert(all.end(), inputs.begin(), inputs.end());
  std::vector<at::Tensor> results = package->loader.boxed_run(std::move(all));
  results.resize(std::min<size_t>(results.size(), outputs));
  return results;
}

void close_package(int64_t number) { Registry<Package>::all().close(number); }

}  // namespace

TORCH_LIBRARY_FRAGMENT(lockstep, library) {
  library.def("open_package", open_package);
  library.def("run_package", run_package);
  library.def("close_package", close_package);
}

}  // namespace lockstep
