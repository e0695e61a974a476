// Runs AOTInductor packages. As operators these release the GIL, which PyTorch's Python runner does not, and
// the hundreds of weights cross from Python once instead of at every step.
#pragma once

#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <memory>
#include <mutex>
#include <unordered_map>

#include "checks.h"

namespace lockstep {

struct Package {
  Package(const std::string& path, std::vector<Tensor> bound)
      : loader(path, "model", /*run_single_threaded=*/true), bound(std::move(bound)) {}

  torch::inductor::AOTIModelPackageLoader loader;
  const std::vector<Tensor> bound;  // The first inputs of every run.
};

inline std::mutex packages_mutex;
// Never destroyed: at exit the tensors in it may outlive the interpreter that they belong to.
inline auto& packages = *new std::unordered_map<int64_t, std::shared_ptr<Package>>;

inline int64_t open_package(std::string path, std::vector<Tensor> bound) {
  static int64_t opened = 0;
  auto package = std::make_shared<Package>(path, std::move(bound));
  const std::lock_guard lock(packages_mutex);
  packages[++opened] = std::move(package);
  return opened;
}

inline std::shared_ptr<Package> find_package(int64_t number, bool remove = false) {
  const std::lock_guard lock(packages_mutex);
  const auto found = packages.find(number);
  TORCH_CHECK_VALUE(found != packages.end(), "package ", number, " is not open");
  return remove ? packages.extract(found).mapped() : found->second;
}

// Returns no more than the first `outputs` results.
inline std::vector<Tensor> run_package(int64_t number, at::TensorList inputs, int64_t outputs) {
  const auto package = find_package(number);
  std::vector<Tensor> all;
  all.reserve(package->bound.size() + inputs.size());
  all.insert(all.end(), package->bound.begin(), package->bound.end());
  all.insert(all.end(), inputs.begin(), inputs.end());
  std::vector<Tensor> results = package->loader.boxed_run(std::move(all));
  results.resize(std::min<size_t>(results.size(), outputs));
  return results;
}

inline void close_package(int64_t number) { find_package(number, /*remove=*/true); }

}  // namespace lockstep
