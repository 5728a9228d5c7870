// The real negotiation code, as simulated ranks on a network with random delays.

#include "runtime/negotiation/negotiator.h"

#include <algorithm>
#include <set>

#include "runtime/core/key.h"
#include "support/text.h"
#include "tests/support/errors.h"
#include "tests/unit/runtime/simulation.h"

namespace halay::test {
namespace {

// The n-th use of a name, which pairs with the n-th use on every other rank.
using Use = std::pair<std::string, int>;

struct Rank {
  Negotiator negotiator;
  std::deque<Proposal> proposals{};  // In the order of submission.
  std::size_t submitted = 0;
  std::set<std::string> pending{};
  std::map<std::string, int> uses{};
  std::map<Use, const Proposal*> outcomes{};
  std::vector<std::vector<Use>> rounds{};  // Without errors, as fusion sees them.
  bool left = false;
  bool in_join = false;
  std::deque<Proposal> stand_ins{};
  std::size_t traffic = 0;  // Bytes sent and received.
};

class World {
 public:
  World(Tree shape, std::size_t cache_capacity, unsigned seed, bool some_run_alone = false)
      : tree(std::move(shape)), some_run_alone_(some_run_alone), random_(seed) {
    for (int rank = 0; rank < tree.size(); ++rank) {
      ranks.push_back({Negotiator(tree, rank, cache_capacity, [this, rank]() -> Proposal& {
        return ranks[rank].stand_ins.emplace_back();
      })});
    }
  }

  void plan(int rank, const std::string& name, std::int64_t extent,
            std::vector<std::uint64_t> votes = {}, bool reusable = true) {
    ranks[rank].proposals.push_back({name, {.shape = {extent}}, std::move(votes), reusable, {}});
    ranks[rank].proposals.back().runs_alone = some_run_alone_ && random_() % 2 == 0;
  }

  /// Lets things happen in random order until nothing more can.
  void run(bool leave) {
    while (true) {
      for (std::size_t turn = 0; turn < 4 * ranks.size(); ++turn) {
        const auto rank = static_cast<int>(random_() % ranks.size());
        switch (random_() % 4) {
          case 0: act(rank, leave); break;
          case 1: flush(rank); break;
          default: deliver();
        }
      }
      if (!network_.empty()) continue;
      bool moved = false;
      for (int rank = 0; rank < tree.size(); ++rank) moved |= act(rank, leave);
      for (int rank = 0; rank < tree.size(); ++rank) moved |= flush(rank);
      if (!moved) return;
    }
  }

  const Tree tree;
  std::deque<Rank> ranks;
  bool needs_all = true;

 private:
  bool act(int index, bool leave) {
    Rank& rank = ranks[index];
    if (rank.submitted < rank.proposals.size()) {
      Proposal& next = rank.proposals[rank.submitted];
      if (rank.in_join) return false;
      if (!rank.pending.insert(next.key).second) return false;
      ++rank.submitted;
      rank.in_join = next.signature.collective == Collective::Join;
      rank.in_join ? rank.negotiator.join(next) : rank.negotiator.submit(next);
      return true;
    }
    if (!leave || std::exchange(rank.left, true)) return false;
    rank.negotiator.leave();
    return true;
  }

  bool flush(int index) {
    Rank& rank = ranks[index];
    Negotiator::Output output = rank.negotiator.flush();
    const bool moved = !output.messages.empty() || !output.rounds.empty();
    for (const Round& round : output.rounds) {
      std::vector<Use> agreed;
      for (const Proposal* proposal : round) {
        const bool stands_in = std::ranges::count(proposal->absent, index) > 0;
        EXPECT_EQ(rank.pending.erase(proposal->key), stands_in ? 0 : 1);
        if (proposal->signature.collective == Collective::Join) rank.in_join = false;
        const Use use{proposal->key, rank.uses[proposal->key]++};
        rank.outcomes[use] = proposal;
        if (proposal->error) continue;
        agreed.push_back(use);
        if (ranks.size() <= 64 && needs_all) expect_submitted_everywhere(use);
      }
      if (!agreed.empty()) rank.rounds.push_back(agreed);
    }
    for (const Message& message : output.messages) rank.traffic += message.bytes.size();
    network_.send(index, std::move(output.messages));
    return moved;
  }

  void expect_submitted_everywhere(const Use& use) {
    for (Rank& other : ranks) {
      EXPECT_GT(other.uses[use.first] + static_cast<int>(other.pending.count(use.first)),
                use.second)
          << use.first << " was decided before every rank had it";
    }
  }

  void deliver() {
    if (network_.empty()) return;
    network_.deliver_one(random_, [this](int from, int to, const std::string& bytes) {
      ranks[to].traffic += bytes.size();
      ranks[to].negotiator.receive(from, bytes);
    });
  }

  bool some_run_alone_;
  std::mt19937 random_;
  Network network_;
};

World random_world(std::mt19937& random) {
  const auto draw = [&](int most) { return static_cast<int>(random() % most) + 1; };
  const int size = draw(random() % 2 == 0 ? 3 : 13), per_host = draw(5), fanout = draw(4);
  const auto capacity = std::array<std::size_t, 4>{0, 1, 4, 100}.at(random() % 4);
  return {make_tree(size, per_host, fanout), capacity, static_cast<unsigned>(random()),
          /*some_run_alone=*/true};
}

void expect_same_rounds_and_an_end(const World& world) {
  for (const Rank& rank : world.ranks) {
    EXPECT_EQ(rank.outcomes.size(), rank.proposals.size());
    EXPECT_EQ(rank.rounds, world.ranks[0].rounds);
    EXPECT_TRUE(rank.negotiator.finished());
  }
}

TEST(Negotiator, AgreesOnOneOrderAndOnEveryMismatch) {
  for (unsigned seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    World world = random_world(random);
    const int size = world.tree.size();
    std::map<Use, int> odd_ranks;  // -1 where all agree.
    for (int step = 0; step < 5; ++step) {
      std::vector<std::pair<std::string, std::int64_t>> ops;
      for (int i = 0; i < 8; ++i) {
        ops.emplace_back(concat("t", i), random() % 4 == 0 ? step + 2 : 1);
        const bool odd = size > 1 && random() % 6 == 0;
        odd_ranks[{ops.back().first, step}] = odd ? static_cast<int>(random() % size) : -1;
      }
      for (int rank = 0; rank < size; ++rank) {
        std::ranges::shuffle(ops, random);
        for (const auto& [name, extent] : ops) {
          const bool odd = odd_ranks[{name, step}] == rank;
          world.plan(rank, name, odd ? 99 : extent, {1U << rank}, name != "t0");
        }
      }
    }
    world.run(/*leave=*/true);

    expect_same_rounds_and_an_end(world);
    for (const auto& [use, odd_rank] : odd_ranks) {
      for (const Rank& rank : world.ranks) {
        const Proposal& outcome = *rank.outcomes.at(use);
        ASSERT_EQ(outcome.error.has_value(), odd_rank >= 0);
        if (odd_rank < 0) {
          EXPECT_EQ(outcome.votes, std::vector<std::uint64_t>{(1U << size) - 1});
          continue;
        }
        EXPECT_STREQ(outcome.error->what(), world.ranks[0].outcomes.at(use)->error->what());
        if (size == 2) continue;
        std::vector<int> others = world.tree.subtree(0);
        std::erase(others, odd_rank);
        EXPECT_TRUE(mentions(outcome.error->what(), {concat("rank ", odd_rank, " has shape [99], ",
                                                            format_ranks(others), " have [")}));
      }
    }
  }
}

TEST(Negotiator, RunsExactlyTheOpsThatAllRanksSubmitBeforeTheyLeave) {
  for (unsigned seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    World world = random_world(random);
    std::vector<std::map<std::string, int>> counts(world.tree.size());
    for (int rank = 0; rank < world.tree.size(); ++rank) {
      const unsigned ops = random() % 3 == 0 ? random() % 12 : 12;
      for (unsigned i = 0; i < ops; ++i) {
        const std::string name = concat("t", i % 3);
        world.plan(rank, name, 1);
        ++counts[rank][name];
      }
      if (random() % 4 != 0) continue;
      world.plan(rank, concat("only", rank), 1);
      ++counts[rank][concat("only", rank)];
    }
    world.run(/*leave=*/true);

    expect_same_rounds_and_an_end(world);
    for (const Rank& rank : world.ranks) {
      for (const auto& [use, outcome] : rank.outcomes) {
        const auto lacks = [name = use.first, nth = use.second](std::map<std::string, int>& count) {
          return count[name] <= nth;
        };
        ASSERT_EQ(outcome->error.has_value(), std::ranges::any_of(counts, lacks));
        if (!outcome->error) continue;
        EXPECT_EQ(outcome->error->code(), ErrorCode::RankLeft);
        const std::string text = outcome->error->what();
        const int blamed = std::stoi(text.substr(text.find("needs rank ") + 11));
        EXPECT_TRUE(lacks(counts[blamed])) << text;
      }
    }
  }
}

TEST(Negotiator, RunsEachSetsOpsInOneOrderWithJoinedRanksStandingIn) {
  for (unsigned seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    World world = random_world(random);
    world.needs_all = false;
    std::vector<std::vector<int>> sets(4, world.tree.subtree(0));
    for (int id = 0; id < 4; ++id) {
      std::ranges::sort(sets[id]);
      if (id == 0) continue;
      std::erase_if(sets[id], [&](int) { return random() % 2 == 0; });
      for (Rank& rank : world.ranks) rank.negotiator.add_set(id, sets[id]);
    }
    const auto has = [](const std::vector<int>& ranks, int rank) {
      return std::ranges::count(ranks, rank) > 0;
    };

    std::map<std::string, int> uses;
    std::map<Use, std::vector<int>> absent;
    for (int epoch = 0; epoch < 2; ++epoch) {
      std::vector<unsigned> steps(world.ranks.size());
      for (unsigned& count : steps) count = random() % 4;
      for (unsigned turn = 0; turn < 12; ++turn) {
        const int id = static_cast<int>(turn % 4);
        std::vector<int> joined;
        for (const int rank : sets[id]) {
          if (steps[rank] <= turn / 4) {
            joined.push_back(rank);
            continue;
          }
          world.plan(rank, key_of(id, "t"), 1, {1U << rank});
          world.ranks[rank].proposals.back().signature.process_set = id;
        }
        if (joined != sets[id]) absent[{key_of(id, "t"), uses[key_of(id, "t")]++}] = joined;
      }
      for (Rank& rank : world.ranks)
        rank.proposals.push_back({"join", {.collective = Collective::Join}, {}, true, {}});
    }
    world.run(/*leave=*/true);

    for (const auto& [use, joined] : absent) {
      const std::vector<int>& members = sets[set_in(use.first)];
      std::uint64_t votes = 0;
      for (const int rank : members) votes |= has(joined, rank) ? 0 : 1U << rank;
      for (const int rank : sets[0]) {
        const auto outcome = world.ranks[rank].outcomes.find(use);
        ASSERT_EQ(outcome != world.ranks[rank].outcomes.end(), has(members, rank));
        if (!has(members, rank)) continue;
        EXPECT_TRUE(!outcome->second->error && outcome->second->absent == joined);
        EXPECT_EQ(outcome->second->votes, std::vector{votes});
      }
    }
    // What two ranks share, they see in the same rounds.
    const auto shared_rounds = [&](int rank, int other) {
      std::vector<std::vector<Use>> rounds = world.ranks[rank].rounds;
      for (auto& round : rounds)
        std::erase_if(round, [&](const Use& use) { return !has(sets[set_in(use.first)], other); });
      std::erase_if(rounds, [](const auto& round) { return round.empty(); });
      return rounds;
    };
    for (const int rank : sets[0]) {
      EXPECT_TRUE(world.ranks[rank].negotiator.finished());
      EXPECT_EQ(world.ranks[rank].outcomes.at({"join", 1})->votes,
                world.ranks[0].outcomes.at({"join", 1})->votes);
      for (int other = 0; other < rank; ++other)
        EXPECT_EQ(shared_rounds(rank, other), shared_rounds(other, rank));
    }
  }
}

TEST(Negotiator, BringsEachRankThePayloadsAndSplitsThatAreForIt) {
  for (unsigned seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    World world = random_world(random);
    const int size = world.tree.size();
    constexpr int kOps = 12;
    for (int rank = 0; rank < size; ++rank) {
      for (int op = 0; op < kOps; ++op) {
        world.plan(rank, concat("t", op % 2), 1);
        Cargo& cargo = world.ranks[rank].proposals.back().cargo;
        cargo.eager_ranks = 1;
        cargo.payloads.push_back({rank, Payload::kToAll, concat(op, " from ", rank)});
        for (int target = 0; target < size; ++target) {
          cargo.payloads.push_back({rank, target, concat(op, " from ", rank, " to ", target)});
          cargo.splits.push_back({rank, target, 1000U * op + 20U * rank + target});
        }
      }
    }
    world.run(/*leave=*/true);

    expect_same_rounds_and_an_end(world);
    for (int rank = 0; rank < size; ++rank) {
      for (int op = 0; op < kOps; ++op) {
        const Cargo& cargo = world.ranks[rank].proposals[op].cargo;
        std::multiset<std::string> found, expected;
        for (const Payload& payload : cargo.payloads) {
          if (payload.target == Payload::kToAll || payload.target == rank)
            found.insert(payload.bytes);
        }
        for (const Split& split : cargo.splits) {
          if (split.target == rank) found.insert(concat(split.count));
        }
        for (int source = 0; source < size; ++source) {
          expected.insert({concat(op, " from ", source), concat(op, " from ", source, " to ", rank),
                           concat(1000 * op + 20 * source + rank)});
        }
        EXPECT_EQ(found, expected);
        EXPECT_EQ(cargo.eager_ranks, size);
      }
    }
  }
}

TEST(Negotiator, DecidesAmongTwoRanksWithOneMessageEachThatMayCross) {
  const Tree tree = make_tree(2, 1);
  Negotiator root(tree, 0, 4), child(tree, 1, 4);
  for (const std::int64_t extent : {5, 5, 6}) {
    Proposal ours{.key = "name", .signature = {.shape = {extent}}, .votes = {1}, .error = {}};
    ours.runs_alone = true;
    Proposal theirs = ours;
    theirs.votes = {2};
    root.submit(ours);
    child.submit(theirs);
    const std::string down = root.flush().messages.at(0).bytes;
    const std::string up = child.flush().messages.at(0).bytes;
    root.receive(1, up);
    child.receive(0, down);
    for (const auto& [negotiator, proposal] : {std::pair(&root, &ours), {&child, &theirs}}) {
      const Negotiator::Output output = negotiator->flush();
      EXPECT_TRUE(output.messages.empty());
      EXPECT_EQ(output.rounds, std::vector<Round>(1, Round{proposal}));
      EXPECT_EQ(proposal->votes, std::vector<std::uint64_t>{3});
    }
  }
}

TEST(Negotiator, SendsARankWithoutChildrenOnlyItsOwnSplits) {
  const auto traffic_of_last_rank = [](int size) {
    World world(make_tree(size, 8), 32, 1);
    for (int rank = 0; rank < size; ++rank) {
      world.plan(rank, "alltoall", 1);
      for (int target = 0; target < size; ++target)
        world.ranks[rank].proposals.back().cargo.splits.push_back({rank, target, 1});
    }
    world.run(/*leave=*/false);
    return world.ranks.back().traffic;
  };
  EXPECT_LE(traffic_of_last_rank(128), 4 * traffic_of_last_rank(32));
}

// The bytes at the busiest rank for one step of 20 tensors, after two steps to warm up.
std::size_t steady_traffic(int size, const std::string& prefix, int one_offs_between = 0) {
  World world(make_tree(size, 8), 32, 1);
  for (int step = 0; step < 3; ++step) {
    for (int rank = 0; rank < size && step == 2; ++rank) {
      for (int i = 0; i < one_offs_between; ++i) world.plan(rank, concat("once", i), 1);
    }
    world.run(/*leave=*/false);
    for (int rank = 0; rank < size; ++rank) {
      world.ranks[rank].traffic = 0;
      for (int i = 0; i < 20; ++i) world.plan(rank, concat(prefix, i), 1);
    }
    world.run(/*leave=*/false);
  }
  std::size_t busiest = 0;
  for (const Rank& rank : world.ranks) {
    EXPECT_EQ(rank.outcomes.size(), 60 + one_offs_between);
    EXPECT_LE(rank.negotiator.cached_names(), 32);
    busiest = std::max(busiest, rank.traffic);
  }
  return busiest;
}

TEST(Negotiator, SendsANameOnlyOnceEvenAmongOneOffs) {
  // Three bytes up and three or four down for each tensor.
  EXPECT_LE(steady_traffic(2, std::string(200, 'n')), 20 * 7);
  EXPECT_LE(steady_traffic(2, std::string(200, 'n'), 300), 20 * 9);
}

TEST(Negotiator, KeepsTheBusiestRanksShareFlatAsRanksAreAdded) {
  EXPECT_LE(steady_traffic(1024, "t"), steady_traffic(128, "t") * 5 / 4);
}

TEST(Negotiator, RefusesDamagedMessages) {
  const Tree tree = make_tree(3, 3);
  Negotiator root(tree, 0, 4), child(tree, 1, 4);
  Proposal proposal{"name", {.shape = {5}}, {}, true, {}};
  child.submit(proposal);
  const std::string whole = child.flush().messages.at(0).bytes;
  EXPECT_TRUE(fails(ErrorCode::Aborted, {"damaged"}, [&] { root.receive(1, whole.substr(0, 5)); }));
  EXPECT_TRUE(fails(ErrorCode::Aborted, {"out of place"}, [&] { child.receive(2, whole); }));
}

TEST(NameCache, MakesRoomForNewNamesOnceOldOnesAreOutOfUse) {
  NameCache cache(4);
  const auto use = [&](const std::string& name) {
    const NameCache::Slot slot = cache.acquire(name);
    const std::pair identity(slot, cache.generation(slot));
    cache.release(slot, true);
    return identity;
  };
  for (int i = 0; i < 8; ++i) use(concat("old", i % 4));
  for (int i = 0; i < 100; ++i) use(concat("new", i % 4));
  const auto before = use("new0");
  for (int i = 1; i < 4; ++i) use(concat("new", i));
  EXPECT_EQ(use("new0"), before);
  EXPECT_EQ(cache.size(), 4);
}

}  // namespace
}  // namespace halay::test
