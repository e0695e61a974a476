#include "program.h"

#include "scratch.h"

namespace lockstep {

Program::Program(std::vector<Value> constants, int64_t inputs, std::span<const std::string> ops,
                 std::span<const int64_t> operands, std::span<const int64_t> outputs)
    : slots_(std::move(constants)), first_input_(slots_.size()), first_result_(first_input_ + inputs) {
  require(inputs >= 0 && inputs <= INT32_MAX, "a program cannot have ", inputs, " inputs");
  size_t slots = first_result_, arguments = 0;
  for (const std::string& name : ops) {
    const Op& op = calls_.emplace_back(Call{find_op(name)}).op;
    slots += op.results, arguments += op.arguments.size();
  }
  require(arguments == operands.size(), "the calls take ", arguments, " arguments, not ", operands.size());
  slots_.resize(slots);
  is_output_.resize(slots);

  std::vector<Call*> last_user(first_result_);  // It has an entry for each slot that has a value so far.
  auto operand = operands.begin();
  for (Call& call : calls_) {
    for (size_t i = 0; i < call.op.arguments.size(); ++i, ++operand) {
      require(size_t(*operand) < last_user.size(), call.op.name, " reads slot ", *operand, ", which has no value yet");
      call.arguments.push_back(&slots_[*operand]);
      last_user[*operand] = &call;
    }
    last_user.insert(last_user.end(), call.op.results, &call);
  }
  for (size_t slot = first_result_; slot < slots; ++slot) last_user[slot]->last_uses.push_back(slot);

  size_t least = first_result_;
  for (const size_t slot : outputs) {
    require(slot >= least && slot < slots, "the outputs must be results, in rising order");
    is_output_[slot] = true;
    least = slot + 1;
  }
}

// Gives each result its memory and its slot. If a call throws, this frees what the earlier ones made.
class Program::Run final : public Results {
 public:
  Run(Program& program, Results& outputs)
      : program_(program), outputs_(outputs), memory_(program.slots_.size() - program.first_result_) {}

  void* allocate(const Shape& shape, Type type) override {
    const size_t slot = program_.first_result_ + made_;
    Tensor result{nullptr, type, shape};
    result.data = program_.is_output_[slot] ? outputs_.allocate(shape, type) : memory_[made_].reserve(result.bytes());
    program_.slots_[slot] = result;
    ++made_;
    return result.data;
  }

  void release(size_t slot) { memory_[slot - program_.first_result_] = {}; }

 private:
  Program& program_;
  Results& outputs_;
  std::vector<Scratch<char>> memory_;
  size_t made_ = 0;
};

void Program::run(std::span<const Tensor> inputs, Results& outputs) {
  const size_t expected = first_result_ - first_input_;
  require(inputs.size() == expected, "the program takes ", expected, " inputs, not ", inputs.size());
  std::copy(inputs.begin(), inputs.end(), slots_.begin() + first_input_);
  Run run(*this, outputs);
  for (const Call& call : calls_) {
    call.op.run(call.arguments.data(), run);
    for (const size_t slot : call.last_uses) run.release(slot);
  }
}

}  // namespace lockstep
