#include "torch_ops/ops/core/objects.h"

#include <ATen/ops/empty.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include "torch_ops/ops/core/launch.h"

namespace halay::detail {
namespace {

// Text and pickles travel as different dtypes, so that ranks which mix them up get a Mismatch.
constexpr at::ScalarType kText = at::kByte, kPickle = at::kChar;

Handle send_bytes(Runtime& runtime, Call call, std::string_view bytes, at::ScalarType kind) {
  const at::Tensor tensor = at::empty({std::ssize(bytes)}, kind);
  std::ranges::copy(bytes, static_cast<char*>(tensor.mutable_data_ptr()));
  return launch_async(runtime, std::move(call), tensor, /*in_place=*/false);
}

// The handle keeps the bytes.
std::string_view all_bytes(const Handle& handle) {
  const at::Tensor tensor = synchronize(handle);
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

template <typename Object>
std::vector<Object> decode_each(const Handle& handle, Object (*decode)(std::string_view)) {
  std::string_view bytes = all_bytes(handle);
  std::vector<Object> objects;
  for (const std::uint64_t length : work_of(handle).tally()) {
    objects.push_back(decode(bytes.substr(0, length)));
    bytes.remove_prefix(length);
  }
  return objects;
}

std::string to_text(std::string_view bytes) {
  return std::string(bytes);
}

// A tensor that kept its device would land on the sender's GPU.
std::string pickle(const c10::IValue& object, const Call& call) {
  try {
    const at::NoGradGuard no_grad;
    const std::vector<char> bytes = torch::jit::pickle_save(object.deepcopy(at::kCPU));
    return {bytes.begin(), bytes.end()};
  } catch (const c10::Error& error) {
    refuse(call, std::string("the object cannot be pickled: ") + error.what_without_backtrace());
  }
}

c10::IValue unpickle(std::string_view bytes) {
  try {
    return bytes.empty() ? c10::IValue() : torch::jit::pickle_load({bytes.begin(), bytes.end()});
  } catch (const c10::Error& error) {
    throw Error(ErrorCode::InvalidArgument,
                std::string("an object cannot be unpickled: ") + error.what_without_backtrace());
  }
}

}  // namespace

HandleOf<std::string> broadcast_text(Runtime& runtime, std::string_view text, int root,
                                     const BroadcastOptions& options) {
  return {send_bytes(runtime, Call(Collective::BroadcastObject, root, options),
                     runtime.place().rank == root ? text : "", kText),
          [](const Handle& handle) { return to_text(all_bytes(handle)); }};
}

HandleOf<std::vector<std::string>> allgather_text(Runtime& runtime, std::string_view text,
                                                  const AllgatherOptions& options) {
  return {send_bytes(runtime, Call(options), text, kText),
          [](const Handle& handle) { return decode_each(handle, to_text); }};
}

HandleOf<c10::IValue> broadcast_pickled(Runtime& runtime, const c10::IValue& object, int root,
                                        const BroadcastOptions& options) {
  const Call call(Collective::BroadcastObject, root, options);
  return {
      send_bytes(runtime, call, runtime.place().rank == root ? pickle(object, call) : "", kPickle),
      [](const Handle& handle) { return unpickle(all_bytes(handle)); }};
}

HandleOf<std::vector<c10::IValue>> allgather_pickled(Runtime& runtime, const c10::IValue& object,
                                                     const AllgatherOptions& options) {
  const Call call(options);
  return {send_bytes(runtime, call, pickle(object, call), kPickle),
          [](const Handle& handle) { return decode_each(handle, unpickle); }};
}

}  // namespace halay::detail
