#include "torch_ops/optimizer/replicas/check_replicas.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/tensor.h>
#include <torch/ordered_dict.h>

#include "support/text.h"
#include "torch_ops/ops/core/launch.h"

namespace halay::detail {

std::uint64_t checksum_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return 0;
  const at::NoGradGuard no_grad;
  at::Tensor values = tensor.to_dense().cpu();
  if (!is_plain(values) || !has_memory(values)) values = plain_copy(values);
  const std::string_view bytes(static_cast<const char*>(values.const_data_ptr()), values.nbytes());
  return std::hash<std::string_view>()(bytes) ^
         hash_of(concat(values.scalar_type(), values.sizes()));
}

void check_replicas(Runtime& runtime, const NamedTensors& tensors, const ReplicaOptions& options) {
  std::vector<std::int64_t> own{std::ssize(tensors)};
  for (const auto& item : tensors) {
    own.push_back(static_cast<std::int64_t>(checksum_of(item.value())));
  }
  Call call(AllgatherOptions{options.name.empty() ? "check_replicas" : options.name,
                             options.process_set});
  const Handle handle =
      launch_async(runtime, std::move(call), at::tensor(own, at::kLong), /*in_place=*/false);
  const auto* next = synchronize(handle).const_data_ptr<std::int64_t>();

  std::vector<std::pair<int, const std::int64_t*>> lists;  // Without the ranks that have joined.
  const std::vector<int> ranks = resolve_set(runtime, options.process_set).ranks();
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    const std::uint64_t length = work_of(handle).tally()[i];
    if (length > 0) lists.emplace_back(ranks[i], std::exchange(next, next + length));
  }
  const auto differs = [&](std::size_t word) {
    return std::ranges::any_of(lists, [&](auto& list) { return list.second[word] != own[word]; });
  };
  const auto describe = [&](std::size_t word, std::string_view label, auto base) {
    std::vector<Opinion> opinions;
    opinions.reserve(lists.size());
    for (const auto& [rank, list] : lists) opinions.push_back({concat(base, list[word]), {rank}});
    return describe_disagreement(label, opinions);
  };

  if (differs(0)) {
    throw Error(ErrorCode::Mismatch,
                "the ranks have different models: " + describe(0, "parameter count", std::dec));
  }
  std::vector<std::size_t> different;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (differs(i + 1)) different.push_back(i);
  }
  if (different.empty()) return;
  throw Error(ErrorCode::Mismatch,
              concat("the replicas differ in ", different.size(), " of ", tensors.size(),
                     " parameters, first in ", quote(tensors[different.front()].key()), ": ",
                     describe(different.front() + 1, "checksum", std::hex), '.', kNewLine,
                     "Call broadcast_parameters() before training, and step only the distributed "
                     "optimizer."));
}

}  // namespace halay::detail
