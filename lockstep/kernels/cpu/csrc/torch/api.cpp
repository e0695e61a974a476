#include "api.h"

#include <dlfcn.h>

#include "../team.h"

namespace lockstep {
namespace {

void* torch_library;
thread_local bool team_size_is_set = false;

}  // namespace

const Torch* torch;

void* find_in_torch(const char* name) {
  void* address = dlsym(torch_library, name);
  if (!address) throw std::runtime_error(join("this PyTorch has no function ", name));
  return address;
}

int32_t torch_constant(const char* name) { return reinterpret_cast<int32_t (*)()>(find_in_torch(name))(); }

void connect_to_torch(void* library) {
  torch_library = library;
  torch = new Torch;
}

Tensor view_of(Handle handle) {
  int32_t device, layout, type;
  torch->device(handle, &device);
  torch->layout(handle, &layout);
  require(device == torch->cpu && layout == torch->strided, "the C++ kernels take only dense CPU tensors");
  void* data;
  int64_t rank, *sizes, *strides;
  bool is_contiguous;
  torch->data(handle, &data);
  torch->type(handle, &type);
  torch->rank(handle, &rank);
  torch->sizes(handle, &sizes);
  torch->is_contiguous(handle, &is_contiguous);
  Tensor tensor{data, Type(std::ranges::find(torch->types, type) - torch->types), Shape(std::span(sizes, rank))};
  if (!is_contiguous) {
    torch->strides(handle, &strides);
    tensor.strides = Shape(std::span(strides, rank));
  }
  return tensor;
}

void* TorchResults::allocate(const Shape& shape, Type type) {
  Handle handle;
  void* data;
  const Shape strides = shape.contiguous_strides();
  const int32_t own_type = torch->types[int(type)];
  if (torch->new_tensor.address(shape.rank(), shape.begin(), strides.begin(), own_type, torch->cpu, 0, &handle))
    throw std::runtime_error(join("there is not enough memory for a ", type, " tensor of shape ", shape));
  tensors.push_back(OwnedTensor(handle));
  torch->data(handle, &data);
  return data;
}

void set_threads(int64_t threads) {
  require(threads >= 1 && threads <= 1024, "threads must be from 1 to 1024, not ", threads);
  set_team_size(threads);
  team_size_is_set = true;
}

void ready_team() {
  if (team_size_is_set) return;
  uint32_t threads;
  torch->threads(&threads);
  set_team_size(threads);
}

}  // namespace lockstep
