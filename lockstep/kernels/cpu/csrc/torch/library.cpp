// Registers the ops and the programs with PyTorch's dispatcher, which releases the GIL while they run.
//
// A kernel here owns what is on its stack. So it takes everything off before it checks anything.

#include <bit>
#include <utility>

#include "../kernels.h"
#include "../program.h"
#include "../registry.h"
#include "api.h"

namespace lockstep {
namespace {

OwnedTensor take_tensor(Boxed boxed) { return OwnedTensor(reinterpret_cast<Handle>(boxed)); }
int64_t take_integer(Boxed boxed) { return boxed; }
double take_number(Boxed boxed) { return std::bit_cast<double>(boxed); }
Boxed give_tensor(OwnedTensor& tensor) { return reinterpret_cast<Boxed>(tensor.release()); }

OwnedTensor take_optional_tensor(Boxed boxed) {
  const std::unique_ptr<Boxed> inner(reinterpret_cast<Boxed*>(boxed));
  return inner ? take_tensor(*inner) : nullptr;
}

std::string take_text(Boxed boxed) {
  const char* characters;
  torch->characters(reinterpret_cast<Text>(boxed), &characters);
  std::string text = characters;
  torch->delete_text(reinterpret_cast<Text>(boxed));
  return text;
}

template <class Item>
std::vector<Item> take_list(Boxed boxed, Item (*take)(Boxed)) {
  const List list = reinterpret_cast<List>(boxed);
  size_t size;
  torch->list_size(list, &size);
  std::vector<Item> items;
  for (Boxed item; items.size() < size; items.push_back(take(item))) torch->list_item(list, items.size(), &item);
  torch->delete_list(list);
  return items;
}

void call_op(const Op& op, Boxed* stack) {
  OwnedTensor tensors[Op::kMostArguments];
  Value values[Op::kMostArguments];
  const Value* arguments[Op::kMostArguments];
  for (size_t i = 0; i < op.arguments.size(); ++i) {
    arguments[i] = values + i;
    switch (op.arguments[i]) {
      case Op::kTensor: tensors[i] = take_tensor(stack[i]); break;
      case Op::kOptionalTensor: tensors[i] = take_optional_tensor(stack[i]); break;
      case Op::kInteger: values[i] = take_integer(stack[i]); break;
      case Op::kFlag: values[i] = take_integer(stack[i] & 1); break;
      case Op::kNumber: values[i] = take_number(stack[i]); break;
    }
  }
  for (size_t i = 0; i < op.arguments.size(); ++i)
    if (tensors[i]) values[i] = view_of(tensors[i].get());
  TorchResults results;
  ready_team();
  op.run(arguments, results);
  std::ranges::transform(results.tensors, stack, give_tensor);
}

struct OpenProgram {
  std::vector<OwnedTensor> tensors;  // These keep the memory of the program's constants alive.
  std::unique_ptr<Program> program;
  std::mutex running;
};

// The slots of the constants are, in this order: an absent tensor, the tensors, the integers and the numbers.
void open_program(Boxed* stack, uint64_t, uint64_t) {
  auto open = std::make_shared<OpenProgram>();
  open->tensors = take_list(stack[0], take_tensor);
  const auto integers = take_list(stack[1], take_integer);
  const auto numbers = take_list(stack[2], take_number);
  const auto ops = take_list(stack[4], take_text);
  const auto operands = take_list(stack[5], take_integer), outputs = take_list(stack[6], take_integer);
  std::vector<Value> constants(1);
  for (const OwnedTensor& tensor : open->tensors) constants.push_back(view_of(tensor.get()));
  constants.insert(constants.end(), integers.begin(), integers.end());
  constants.insert(constants.end(), numbers.begin(), numbers.end());
  open->program = std::make_unique<Program>(std::move(constants), take_integer(stack[3]), ops, operands, outputs);
  stack[0] = Registry<OpenProgram>::all().open(std::move(open));
}

void run_program(Boxed* stack, uint64_t, uint64_t) {
  const auto tensors = take_list(stack[1], take_tensor);
  const auto open = Registry<OpenProgram>::all().find(take_integer(stack[0]));
  std::vector<Tensor> inputs;
  for (const OwnedTensor& tensor : tensors) inputs.push_back(view_of(tensor.get()));
  TorchResults results;
  ready_team();
  const std::lock_guard lock(open->running);
  open->program->run(inputs, results);
  List list;
  torch->new_list(results.tensors.size(), &list);
  for (OwnedTensor& tensor : results.tensors) torch->append(list, give_tensor(tensor));
  stack[0] = reinterpret_cast<Boxed>(list);
}

// The dispatcher passes a kernel no context, so each op needs a function of its own.
template <size_t... Index>
BoxedKernel kernel_of(size_t op, std::index_sequence<Index...>) {
  constexpr BoxedKernel kernels[] = {[](Boxed* stack, uint64_t, uint64_t) { call_op(all_ops()[Index], stack); }...};
  return kernels[op];
}

void register_kernels() {
  Library on_cpu, anywhere;  // Deleting these would take the kernels away again.
  torch->new_library("lockstep", "CPU", __FILE__, __LINE__, &on_cpu);
  torch->new_library("lockstep", "CompositeExplicitAutograd", __FILE__, __LINE__, &anywhere);
  for (size_t op = 0; op < all_ops().size(); ++op) {
    const BoxedKernel kernel = kernel_of(op, std::make_index_sequence<Op::kMostOps>{});
    torch->implement(on_cpu, all_ops()[op].name, kernel, Torch::kVersion);
  }
  const std::pair<const char*, BoxedKernel> others[] = {
      {"set_threads", [](Boxed* stack, uint64_t, uint64_t) { set_threads(take_integer(stack[0])); }},
      {"open_program", open_program},
      {"run_program", run_program},
      {"close_program", [](Boxed* stack, uint64_t, uint64_t) { Registry<OpenProgram>::all().close(stack[0]); }},
  };
  for (const auto& [name, kernel] : others) torch->implement(anywhere, name, kernel, Torch::kVersion);
}

}  // namespace

// Python calls this once, with the handle of a library that links to PyTorch. It returns null, or what went wrong.
LOCKSTEP_EXPORT const char* lockstep_open(void* library) {
  static std::string failure;
  try {
    connect_to_torch(library);
    register_kernels();
    return nullptr;
  } catch (const std::exception& error) {
    return (failure = error.what()).c_str();
  }
}

LOCKSTEP_EXPORT const char* lockstep_instruction_set() { return instruction_set(); }

}  // namespace lockstep
