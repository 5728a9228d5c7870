#include "torch_ops/elastic/transfer.h"

#include <ATen/MemoryOverlap.h>
#include <torch/ordered_dict.h>

#include <sstream>
#include <unordered_set>

#include "support/text.h"
#include "torch_ops/elastic/record.h"
#include "torch_ops/ops/core/objects.h"
#include "torch_ops/optimizer/core/agreement.h"
#include "torch_ops/optimizer/replicas/broadcast.h"

namespace halay::detail {
namespace {

// Writes a line for each label.
class StructureLister final : public Walker {
 public:
  const std::string& lines() const { return lines_; }

  void label(std::string_view name, std::string_view fact, std::int64_t number) override {
    if (!lines_.empty()) lines_ += '\n';
    if (!name.empty()) lines_ += quote(name) + " as ";
    lines_ += fact;
    if (number != 0) lines_ += concat(' ', number);
  }

  void parameter(const at::Tensor& tensor) override {
    lines_ += concat(" (", tensor.scalar_type(), ' ', format_shape(tensor.sizes()), " on ",
                     tensor.device().type());
    lines_ += seen_.insert(tensor.unsafeGetTensorImpl()).second ? ")" : ", as listed before)";
  }

 private:
  std::string lines_;
  std::unordered_set<const void*> seen_;
};

std::string first_difference(const std::vector<std::string>& lists) {
  std::vector<std::istringstream> streams(lists.begin(), lists.end());
  std::string place;
  while (true) {
    std::vector<Opinion> opinions;
    bool goes_on = false;
    for (std::istringstream& stream : streams) {
      std::string line;
      goes_on |= static_cast<bool>(std::getline(stream, line));
      opinions.push_back({line.empty() ? "none" : line, {static_cast<int>(opinions.size())}});
    }
    const std::string difference = describe_disagreement("the part", opinions);
    if (!difference.empty() || !goes_on) return difference + place;
    const std::string& line = opinions.front().value;
    if (line.ends_with("module")) place = ". It comes after " + line;
  }
}

void require_same_structure(Runtime& runtime, const Walk& walk, const ProcessSet& among) {
  StructureLister lister;
  walk(lister);
  Vote vote;
  vote.add_hash(hash_of(lister.lines()));
  vote.run(runtime, "elastic.structure", among);
  if (vote.take_agreement()) return;
  const std::vector<std::string> lists =
      synchronize(allgather_text(runtime, lister.lines(), {"elastic.structures", among}));
  throw Error(ErrorCode::Mismatch, "the ranks' elastic states differ: " + first_difference(lists));
}

void broadcast_listed(Runtime& runtime, const RecordWalker& walker,
                      const TransferOptions& options) {
  NamedTensors tensors;
  for (const at::Tensor& tensor : walker.listed()) {
    // Only the root can have such a one, and a broadcast in place would refuse it.
    const bool is_expanded = at::has_internal_overlap(tensor) == at::MemOverlap::Yes;
    tensors.insert(std::to_string(tensors.size()), is_expanded ? tensor.contiguous() : tensor);
  }
  broadcast_parameters(runtime, tensors, options.root, {"elastic.state", options.among});
}

}  // namespace

void transfer_state(Runtime& runtime, const Walk& walk, const TransferOptions& options) {
  if (runtime.place().size == 1) return;
  require_same_structure(runtime, walk, options.among);
  const bool is_donor = runtime.place().rank == options.root;
  RecordWriter writer;
  if (is_donor) walk(writer);
  const std::string record = synchronize(
      broadcast_text(runtime, writer.record(), options.root, {"elastic.record", options.among}));
  if (is_donor) {
    broadcast_listed(runtime, writer, options);
    return;
  }
  using enum RecordReader::Source;
  RecordReader reader(record, options.holds_same_commit ? RankWithSameCommit : AnotherRank);
  walk(reader);
  broadcast_listed(runtime, reader, options);
}

}  // namespace halay::detail
