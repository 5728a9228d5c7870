// Drives the real negotiation code with simulated ranks, and counts the busiest one's traffic.

#include <cstdio>
#include <deque>
#include <iostream>
#include <span>

#include "runtime/negotiation/negotiator.h"
#include "support/command_line.h"

namespace {

using namespace halay;

struct Traffic {
  std::size_t messages = 0;
  std::size_t bytes = 0;
};

Tree make_tree(int ranks, int per_host) {
  std::vector<int> host_of(ranks);
  for (int rank = 0; rank < ranks; ++rank) host_of[rank] = rank / per_host;
  return {host_of, std::vector<std::string>(host_of.back() + 1)};
}

class Job {
 public:
  Job(int ranks, int per_host, int tensors) : tree_(make_tree(ranks, per_host)) {
    for (int i = 0; i < tensors; ++i) {
      step_.push_back(
          {"grad.layers." + std::to_string(i) + ".weight", {.shape = {256, 256}}, {}, true, {}});
    }
    // DistributedOptimizer's vote: a word for each gradient, and two hashes with complements.
    constexpr std::uint64_t kHash = 0x9e3779b97f4a7c15;
    std::vector<std::uint64_t> votes(tensors, 7);
    votes.insert(votes.end(), {kHash, ~kHash, kHash, ~kHash});
    step_.push_back({"optimizer.step",
                     {.collective = Collective::Barrier, .shape = {tensors + 4}},
                     votes,
                     true,
                     {}});
    for (int rank = 0; rank < ranks; ++rank) ranks_.push_back({Negotiator(tree_, rank, 32768)});
  }

  /// One training step, whose ops come `together` at a time. Returns the most that a rank sent
  /// and received.
  Traffic step(std::size_t together) {
    for (Rank& rank : ranks_) rank.traffic = {};
    for (std::size_t first = 0; first < step_.size(); first += together) {
      negotiate(std::span(step_).subspan(first, std::min(together, step_.size() - first)));
    }
    Traffic most;
    for (const Rank& rank : ranks_) {
      most.messages = std::max(most.messages, rank.traffic.messages);
      most.bytes = std::max(most.bytes, rank.traffic.bytes);
    }
    return most;
  }

 private:
  struct Rank {
    Negotiator negotiator;
    std::vector<Proposal> proposals{};
    std::size_t decided = 0;
    Traffic traffic{};
  };

  void negotiate(std::span<const Proposal> ops) {
    for (int index = 0; index < tree_.size(); ++index) {
      Rank& rank = ranks_[index];
      rank.proposals.assign(ops.begin(), ops.end());
      rank.decided = 0;
      for (Proposal& proposal : rank.proposals) rank.negotiator.submit(proposal);
      flush(index);
    }
    for (; !in_transit_.empty(); in_transit_.pop_front()) {
      const auto& [from, message] = in_transit_.front();
      ranks_[message.to].negotiator.receive(from, message.bytes);
      flush(message.to);
    }
    for (const Rank& rank : ranks_) {
      if (rank.decided != ops.size()) throw std::runtime_error("a rank is missing a decision");
    }
  }

  void flush(int from) {
    Negotiator::Output output = ranks_[from].negotiator.flush();
    for (const Round& round : output.rounds) {
      ranks_[from].decided += std::ranges::count_if(round, [](Proposal* p) { return !p->error; });
    }
    for (Message& message : output.messages) {
      for (const int end : {from, message.to}) {
        ++ranks_[end].traffic.messages;
        ranks_[end].traffic.bytes += message.bytes.size();
      }
      in_transit_.emplace_back(from, std::move(message));
    }
  }

  Tree tree_;
  std::vector<Proposal> step_;
  std::deque<Rank> ranks_;
  std::deque<std::pair<int, Message>> in_transit_;
};

}  // namespace

int main(int argc, char** argv) try {
  std::vector<int> rank_counts{2, 8, 64, 128, 512, 1024, 4096};
  int per_host = 8, tensors = 161;
  const std::vector<cli::Option> options{
      {"--ranks", cli::number(rank_counts, 1, 16384),
       "The sizes of the jobs. Default: 2,8,64,128,512,1024,4096"},
      {"--per-host", cli::number(per_host, 1, 16384), "Ranks on each host"},
      {"--tensors", cli::number(tensors, 1, 2000), "Gradients in a step"}};
  const cli::Program program{
      "halay-scale",
      "Counts the negotiation's messages and bytes in a training step, on simulated ranks.",
      {{"Options", options}}};
  const std::string answer = cli::parse(program, {argv + 1, argv + argc}).answer;
  if (!answer.empty()) {
    std::cout << answer;
    return 0;
  }

  std::printf(
      "Sent and received in a step by the busiest rank, with %d gradients and %d ranks on a "
      "host.\n\n%6s %20s %20s %20s\n%6s",
      tensors, per_host, "", "first step", "later, all at once", "later, one by one", "ranks");
  for (int column = 0; column < 3; ++column) std::printf(" %10s %9s", "messages", "bytes");
  for (const int ranks : rank_counts) {
    Job job(ranks, per_host, tensors);
    std::printf("\n%6d", ranks);
    for (const int together : {tensors + 1, tensors + 1, 1}) {
      const Traffic traffic = job.step(together);
      std::printf(" %10zu %9zu", traffic.messages, traffic.bytes);
    }
  }
  std::printf("\n");
  return 0;
} catch (const cli::UsageError& error) {
  std::cerr << "halay-scale: " << error.what() << '\n';
  return cli::UsageError::kExitCode;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
