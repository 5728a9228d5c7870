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

void require_same_structure(Runtime& runtime, const Walk& walk) {
  StructureLister lister;
  walk(lister);
  Vote vote;
  vote.add_hash(hash_of(lister.lines()));
  vote.run(runtime, "elastic.structure", global_process_set);
  if (vote.take_agreement()) return;
  const std::vector<std::string> lists =
      synchronize(allgather_text(runtime, lister.lines(), {"elastic.structures"}));
  throw Error(ErrorCode::Mismatch, "the ranks' elastic states differ: " + first_difference(lists));
}

void broadcast_listed(Runtime& runtime, const RecordWalker& walker) {
  NamedTensors tensors;
  for (const at::Tensor& tensor : walker.listed()) {
    // Only rank 0 can have such a one, and a broadcast in place would refuse it.
    const bool is_expanded = at::has_internal_overlap(tensor) == at::MemOverlap::Yes;
    tensors.insert(std::to_string(tensors.size()), is_expanded ? tensor.contiguous() : tensor);
  }
  broadcast_parameters(runtime, tensors, 0, {"elastic.state"});
}

}  // namespace

void transfer_state(Runtime& runtime, const Walk& walk, bool holds_same_commit) {
  if (runtime.place().size == 1) return;
  require_same_structure(runtime, walk);
  const bool is_donor = runtime.place().rank == 0;
  RecordWriter writer;
  if (is_donor) walk(writer);
  const std::string record =
      synchronize(broadcast_text(runtime, writer.record(), 0, {"elastic.record"}));
  if (is_donor) {
    broadcast_listed(runtime, writer);
    return;
  }
  using enum RecordReader::Source;
  RecordReader reader(record, holds_same_commit ? RankWithSameCommit : AnotherRank);
  walk(reader);
  broadcast_listed(runtime, reader);
}

}  // namespace halay::detail
