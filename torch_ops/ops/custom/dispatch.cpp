#include "torch_ops/ops/custom/dispatch.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/tensor.h>
#include <halay/traits.h>

#include <climits>

#include "support/text.h"
#include "torch_ops/ops/core/error_translator.h"

namespace halay::dispatch {
namespace {

using detail::Call;

int clamp_to_int(std::int64_t number) {
  return static_cast<int>(std::clamp<std::int64_t>(number, INT_MIN, INT_MAX));
}

// One of the arguments that follow the tensors.
struct Argument {
  std::string_view declaration;
  bool (*belongs_to)(Collective);
  c10::IValue (*get)(const Call&);
  void (*set)(Call&, const c10::IValue&);
};

bool always(Collective /*collective*/) {
  return true;
}

bool reduces(Collective collective) {
  return traits_of(collective).reduces;
}

constexpr std::array<Argument, 8> kArguments{{
    {"int root", [](Collective c) { return traits_of(c).rooted; },
     [](const Call& c) -> c10::IValue { return c.signature.root; },
     [](Call& c, const c10::IValue& v) { c.signature.root = clamp_to_int(v.toInt()); }},
    {R"(str name="")", always, [](const Call& c) -> c10::IValue { return c.name; },
     [](Call& c, const c10::IValue& v) { c.name = v.toStringRef(); }},
    {"int op=0", reduces,
     [](const Call& c) -> c10::IValue { return static_cast<int>(c.signature.op); },
     [](Call& c, const c10::IValue& v) { c.signature.op = to_reduce_op(v.toInt()); }},
    {"float prescale=1.0", reduces,
     [](const Call& c) -> c10::IValue { return c.signature.prescale; },
     [](Call& c, const c10::IValue& v) { c.signature.prescale = v.toDouble(); }},
    {"float postscale=1.0", reduces,
     [](const Call& c) -> c10::IValue { return c.signature.postscale; },
     [](Call& c, const c10::IValue& v) { c.signature.postscale = v.toDouble(); }},
    {"int compression=0", reduces,
     [](const Call& c) -> c10::IValue { return static_cast<int>(c.compression.kind); },
     [](Call& c, const c10::IValue& v) {
       if (v.toInt() < 0 || v.toInt() > static_cast<int>(Compression::LowRank)) {
         detail::refuse(c, "the compression is unknown");
       }
       c.compression = static_cast<Compression::Kind>(v.toInt());
     }},
    {"int[] splits=[]", [](Collective c) { return c == Collective::Alltoall; },
     [](const Call& c) -> c10::IValue { return c.splits; },
     [](Call& c, const c10::IValue& v) { c.splits = v.toIntVector(); }},
    {"int process_set=0", always,
     [](const Call& c) -> c10::IValue { return c.signature.process_set; },
     [](Call& c, const c10::IValue& v) { c.signature.process_set = clamp_to_int(v.toInt()); }},
}};

class Boxed final : public c10::OperatorKernel {
 public:
  Boxed(const Op& op, Kernel kernel) : op_(op), kernel_(kernel) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) const try {
    const std::size_t count = handle.schema().arguments().size();
    const c10::IValue* next = torch::jit::last(*stack, count).data();
    const Tensors inputs = op_.grouped ? next->toTensorVector() : Tensors{next->toTensor()};
    Call call(op_.collective, "");
    for (const Argument& argument : kArguments) {
      if (argument.belongs_to(op_.collective)) argument.set(call, *++next);
    }
    torch::jit::drop(*stack, count);
    c10::IValue result = kernel_(op_, call, inputs);
    if (op_.async || (op_.grouped && !op_.in_place)) {
      stack->push_back(std::move(result));
    } else {
      std::ranges::copy(result.toListRef(), std::back_inserter(*stack));
    }
  } catch (const Error& error) {
    detail::translate_error(error);
    throw;
  }

 private:
  Op op_;
  Kernel kernel_;
};

}  // namespace

std::string Op::name() const {
  return std::string(grouped ? "grouped_" : "").append(name_of(collective)) +
         (async ? "_async" : "") + (in_place ? "_" : "");
}

std::string Op::schema() const {
  std::string text =
      concat(name(), "(Tensor", in_place ? "(a!)" : "", grouped ? "[] tensors" : " tensor");
  for (const Argument& argument : kArguments) {
    if (argument.belongs_to(collective)) text.append(", ").append(argument.declaration);
  }
  if (async) return text + ") -> int";
  if (in_place) return text + ") -> ()";
  if (collective == Collective::Alltoall) return text + ") -> (Tensor, Tensor)";
  return text + (grouped ? ") -> Tensor[]" : ") -> Tensor");
}

Tensors Op::operator()(const Call& call, at::TensorList inputs) const {
  torch::jit::Stack stack{grouped ? c10::IValue(inputs) : c10::IValue(inputs.front())};
  for (const Argument& argument : kArguments) {
    if (argument.belongs_to(collective)) stack.push_back(argument.get(call));
  }
  c10::Dispatcher::singleton().findSchemaOrThrow(("halay::" + name()).c_str(), "").callBoxed(stack);
  if (grouped && !in_place) return stack.front().toTensorVector();
  Tensors outputs;
  for (const c10::IValue& output : stack) outputs.push_back(output.toTensor());
  return outputs;
}

std::span<const Op> all_ops() {
  static const std::vector<Op> ops = [] {
    using enum Collective;
    std::vector<Op> made;
    for (const Op op : std::initializer_list<Op>{{Allreduce},
                                                 {Allreduce, false, true},
                                                 {Allreduce, true},
                                                 {Allreduce, true, true},
                                                 {Broadcast},
                                                 {Broadcast, false, true},
                                                 {Allgather},
                                                 {Allgather, true},
                                                 {Alltoall},
                                                 {Reducescatter},
                                                 {Reducescatter, true}}) {
      made.push_back(op);
      made.emplace_back(op).async = true;
    }
    return made;
  }();
  return ops;
}

torch::CppFunction make_kernel(const Op& op, Kernel kernel) {
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Boxed>(op, kernel));
}

Tensors outputs_of(const Op& op, const Handle& handle) {
  Tensors outputs = detail::results_of(handle);
  if (op.in_place && !op.async) return {};
  if (op.collective != Collective::Alltoall) return outputs;
  const std::span<const std::uint64_t> rows = detail::work_of(handle).tally();
  outputs.push_back(at::tensor(std::vector<std::int64_t>(rows.begin(), rows.end()), at::kLong));
  return outputs;
}

ReduceOp to_reduce_op(std::int64_t number) {
  if (number >= 0 && number <= static_cast<int>(Product)) return static_cast<ReduceOp>(number);
  throw Error(ErrorCode::InvalidArgument, concat(number, " is no reduction op"));
}

ProcessSet to_process_set(std::int64_t id) {
  return runtime().process_set(clamp_to_int(id));
}

}  // namespace halay::dispatch
