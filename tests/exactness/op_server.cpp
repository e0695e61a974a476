// Serves the ops over standard input and output, so that an emulator can run them for an engine outside it.
// emulated.py is the other end, and describes the messages.

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <vector>

#include "kernels.h"
#include "ops.h"

using namespace lockstep;

namespace {

void receive(void* data, size_t bytes) {
  if (std::fread(data, 1, bytes, stdin) != bytes) std::_Exit(0);
}

template <class Number = int64_t>
Number receive() {
  Number number;
  receive(&number, sizeof number);
  return number;
}

void send(int64_t number) { std::fwrite(&number, sizeof number, 1, stdout); }

void send(const Tensor& tensor) {
  send(int64_t(tensor.type));
  send(tensor.shape.rank());
  for (const int64_t size : tensor.shape) send(size);
  std::fwrite(tensor.data, 1, tensor.bytes(), stdout);
}

struct Tensors final : Results {
  std::deque<std::vector<char>> memory;
  std::vector<Tensor> tensors;

  void* allocate(const Shape& shape, Type type) override {
    void* data = memory.emplace_back(shape.count() * size_of(type) + 1).data();
    return tensors.emplace_back(Tensor{data, type, shape}).data;
  }

  Tensor receive_one() {
    const Type type = Type(receive());
    std::vector<int64_t> sizes(receive());
    for (int64_t& size : sizes) size = receive();
    allocate(Shape(sizes), type);
    receive(tensors.back().data, tensors.back().bytes());
    return tensors.back();
  }
};

void serve_one_call() {
  std::string name(receive(), ' ');
  receive(name.data(), name.size());
  const Op& op = find_op(name);
  Tensors read, written, results;
  std::deque<Value> values;
  std::vector<const Value*> arguments;
  for (const Op::Kind kind : op.arguments) {
    Value& value = values.emplace_back();
    if (kind == Op::kNumber) value = receive<double>();
    else if (kind == Op::kInteger || kind == Op::kFlag) value = receive();
    else if (const int64_t use = receive()) value = (use == 2 ? written : read).receive_one();
    arguments.push_back(&value);
  }
  op.run(arguments.data(), results);
  for (const Tensors* group : {&written, &results})
    for (const Tensor& tensor : group->tensors) send(tensor);
}

}  // namespace

int main() {
  std::puts(instruction_set());
  while (std::fflush(stdout) == 0) serve_one_call();
}
