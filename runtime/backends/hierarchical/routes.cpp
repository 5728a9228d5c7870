#include "runtime/backends/hierarchical/routes.h"

#include <algorithm>
#include <numeric>

namespace halay {
namespace {

// A shorter share would cost more as a message than it saves on a link.
constexpr std::size_t kLeastShareBytes = 4096;

// Calls `visit` with the index and range of up to `most` nearly equal slices.
void for_each_slice(Range range, int most, const auto& visit) {
  const auto count =
      static_cast<int>(std::clamp<std::size_t>(range.size() / kLeastShareBytes, 1, most));
  for (int index = 0; index < count; ++index) {
    if (const Range slice = range.slice(index, count); slice.size() > 0) visit(index, slice);
  }
}

}  // namespace

Routes::Routes(Tree tree) : tree_(std::move(tree)), local_rank_(tree_.size()) {
  for (int host = 0; host < tree_.host_count(); ++host) {
    int local = 0;
    for (const int rank : tree_.ranks_of(host)) local_rank_[rank] = local++;
    most_local_ranks_ = std::max(most_local_ranks_, local);
  }
}

int Routes::on_rail(int rail, int host) const {
  const std::vector<int>& ranks = tree_.ranks_of(host);
  return ranks[rail % ranks.size()];
}

int Routes::carrier(const Batch& batch, const Share& share, int host) const {
  if (!batch.reduces() && tree_.host_of(share.lane->source) == host) return share.lane->source;
  if (batch.scatters() && tree_.host_of(share.target) == host) return share.target;
  return tree_.host_of(share.owner) == host ? share.owner : on_rail(share.rail, host);
}

// A rank of a smaller host takes several rails, so that all ranks of a larger one carry for it.
void Routes::add_shares(const Lane& lane, Range range, int owner, std::vector<Share>& shares,
                        int target) const {
  const auto beside = static_cast<int>(tree_.ranks_of(tree_.host_of(owner)).size());
  for_each_slice(range, (most_local_ranks_ + beside - 1) / beside, [&](int index, Range slice) {
    shares.push_back({&lane, slice, owner, local_rank_[owner] + index * beside, target});
  });
}

void Routes::divide(const Chunk& chunk, std::vector<Share>& shares) const {
  shares.clear();
  const Batch& batch = *chunk.batch;
  if (batch.kind == Batch::Kind::Allreduce) {
    divide_allreduce(chunk, shares);
  } else if (batch.kind == Batch::Kind::Reducescatter) {
    divide_reducescatter(chunk, shares);
  } else {
    divide_copies(chunk, shares);
  }
}

// Each host owns equally much, however many ranks it has. If only a root needs the result, its link
// would carry both the inputs of its own part and the results of the others. So among two hosts it
// owns everything, and among more, nothing.
void Routes::divide_allreduce(const Chunk& chunk, std::vector<Share>& shares) const {
  const int hosts = tree_.host_count();
  int first = 0, owners = hosts;
  if (const std::optional<int> root = chunk.batch->root) {
    first = tree_.host_of(*root) + (hosts == 2 ? 0 : 1);
    owners = hosts - 1;
  }
  for_each_slice(chunk.range, owners, [&](int index, Range of_host) {
    const std::vector<int>& ranks = tree_.ranks_of((first + index) % hosts);
    for_each_slice(of_host, static_cast<int>(ranks.size()), [&](int local, Range range) {
      add_shares(chunk.batch->lanes.front(), range, ranks[local], shares);
    });
  });
}

// A host receives an input from every other for what it owns. Where that is more than any host has
// to send, the host leaves a part to those with room, and receives only its sum.
void Routes::divide_reducescatter(const Chunk& chunk, std::vector<Share>& shares) const {
  const std::vector<Lane>& lanes = chunk.batch->lanes;
  const auto others = static_cast<std::size_t>(tree_.host_count() - 1);
  std::vector<std::size_t> wanted(tree_.host_count());
  for (int rank = 0; rank < tree_.size(); ++rank)
    wanted[tree_.host_of(rank)] += chunk.range.within(lanes[rank]).size();
  const std::size_t bound = std::reduce(wanted.begin(), wanted.end()) - std::ranges::min(wanted);

  int helper = -1;
  std::size_t room = 0;  // Of the helper.
  for (int rank = 0; rank < tree_.size(); ++rank) {
    Range rest = chunk.range.within(lanes[rank]);
    const std::size_t of_host = wanted[tree_.host_of(rank)];
    std::size_t excess = 0;
    if (others > 1 && others * of_host > bound + bound / 16)
      excess = rest.size() - rest.size() * ((bound - of_host) / (others - 1)) / of_host;
    while (excess >= kLeastShareBytes && helper < tree_.host_count()) {
      if (room < kLeastShareBytes) {
        if (++helper < tree_.host_count())
          room = bound / others - std::min(bound / others, wanted[helper]);
        continue;
      }
      const std::size_t bytes = std::min(excess, room) / kCutBytes * kCutBytes;
      add_shares(lanes[rank], {rest.begin, rest.begin + bytes}, on_rail(local_rank_[rank], helper),
                 shares, rank);
      rest.begin += bytes;
      excess -= bytes;
      room -= bytes;
    }
    add_shares(lanes[rank], rest, rank, shares, rank);
  }
}

// Whether some host, in sending its lanes to every other, would send clearly more than the most
// that any has to receive.
bool Routes::is_skewed(const Chunk& chunk) const {
  std::vector<std::size_t> bytes(tree_.host_count());
  for (const Lane& lane : chunk.batch->lanes)
    bytes[tree_.host_of(lane.source)] += chunk.range.within(lane).size();
  const auto [least, most] = std::ranges::minmax(bytes);
  const std::size_t received = std::reduce(bytes.begin(), bytes.end()) - least;
  return most * (bytes.size() - 1) > received + received / 16;
}

// A skewed lane is scattered among the other hosts, which pass their slices on. Then no host sends
// more than some other has to receive.
void Routes::divide_copies(const Chunk& chunk, std::vector<Share>& shares) const {
  const int hosts = tree_.host_count();
  const bool is_relayed = hosts > 2 && is_skewed(chunk);
  int turn = 0;
  for (const Lane& lane : chunk.batch->lanes) {
    for_each_slice(chunk.range.within(lane), is_relayed ? hosts - 1 : 1, [&](int, Range range) {
      const int host = (tree_.host_of(lane.source) + 1 + turn++ % (hosts - 1)) % hosts;
      add_shares(lane, range, is_relayed ? on_rail(local_rank_[lane.source], host) : lane.source,
                 shares);
    });
  }
}

}  // namespace halay
