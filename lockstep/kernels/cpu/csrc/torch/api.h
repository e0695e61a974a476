// PyTorch's tensors, reached through its stable C interface.
//
// PyTorch keeps these functions unchanged in later releases. They are declared here and looked up when the library is
// opened, so building it needs no PyTorch, and one build serves every release and every version of Python.
#pragma once

#include <memory>
#include <vector>

#include "../ops.h"

#define LOCKSTEP_EXPORT extern "C" __attribute__((visibility("default")))

namespace lockstep {

using Handle = struct TorchTensor*;
using List = struct TorchList*;
using Text = struct TorchString*;
using Library = struct TorchLibrary*;
using Boxed = uint64_t;  // An entry of the dispatcher's stack: a number's bits, or a pointer that its reader frees.
using BoxedKernel = void (*)(Boxed* stack, uint64_t arguments, uint64_t results);

void* find_in_torch(const char* name);
int32_t torch_constant(const char* name);

// Calling one throws if PyTorch reports a failure.
template <class... Arguments>
struct TorchFunction {
  const char* name;
  int32_t (*address)(Arguments...) = reinterpret_cast<int32_t (*)(Arguments...)>(find_in_torch(name));

  void operator()(Arguments... arguments) const {
    if (address(arguments...)) throw std::runtime_error(std::string(name) + " failed");
  }
};

struct Torch {
  static constexpr uint64_t kVersion = uint64_t{2} << 56 | uint64_t{11} << 48;  // The release whose forms these are.

  TorchFunction<Handle, void**> data{"aoti_torch_get_data_ptr"};
  TorchFunction<Handle, int64_t*> rank{"aoti_torch_get_dim"};
  TorchFunction<Handle, int64_t**> sizes{"aoti_torch_get_sizes"}, strides{"aoti_torch_get_strides"};
  TorchFunction<Handle, int32_t*> type{"aoti_torch_get_dtype"}, device{"aoti_torch_get_device_type"},
      layout{"aoti_torch_get_layout"};
  TorchFunction<Handle, bool*> is_contiguous{"aoti_torch_is_contiguous"};
  TorchFunction<int64_t, const int64_t*, const int64_t*, int32_t, int32_t, int32_t, Handle*> new_tensor{
      "aoti_torch_empty_strided"};
  TorchFunction<Handle> delete_tensor{"aoti_torch_delete_tensor_object"};

  TorchFunction<size_t, List*> new_list{"torch_new_list_reserve_size"};
  TorchFunction<List, size_t*> list_size{"torch_list_size"};
  TorchFunction<List, size_t, Boxed*> list_item{"torch_list_get_item"};
  TorchFunction<List, Boxed> append{"torch_list_push_back"};
  TorchFunction<List> delete_list{"torch_delete_list"};
  TorchFunction<Text, const char**> characters{"torch_string_c_str"};
  TorchFunction<Text> delete_text{"torch_delete_string"};

  TorchFunction<uint32_t*> threads{"torch_get_num_threads"};
  TorchFunction<const char*, const char*, const char*, uint32_t, Library*> new_library{"aoti_torch_library_init_impl"};
  TorchFunction<Library, const char*, BoxedKernel, uint64_t> implement{"torch_library_impl"};

  int32_t cpu = torch_constant("aoti_torch_device_type_cpu"), strided = torch_constant("aoti_torch_layout_strided");
  int32_t types[int(Type::kOther)] = {  // They are in the order of `Type`.
      torch_constant("aoti_torch_dtype_float32"), torch_constant("aoti_torch_dtype_bfloat16"),
      torch_constant("aoti_torch_dtype_float16"), torch_constant("aoti_torch_dtype_int64"),
      torch_constant("aoti_torch_dtype_int32"),   torch_constant("aoti_torch_dtype_uint8"),
      torch_constant("aoti_torch_dtype_bool"),    torch_constant("aoti_torch_dtype_int8")};
};

// Looks the functions up in `library`, a result of `dlopen`. Nothing else here may be called before.
void connect_to_torch(void* library);
extern const Torch* torch;

struct DeleteTensor {
  void operator()(Handle handle) const { torch->delete_tensor.address(handle); }
};
using OwnedTensor = std::unique_ptr<TorchTensor, DeleteTensor>;

Tensor view_of(Handle handle);

// Results that are PyTorch's tensors, for the caller to take.
struct TorchResults final : Results {
  std::vector<OwnedTensor> tensors;

  void* allocate(const Shape& shape, Type type) override;
};

// A thread that has not asked for a count of its own follows PyTorch's, which `ready_team` reads.
void set_threads(int64_t threads);
void ready_team();

}  // namespace lockstep
