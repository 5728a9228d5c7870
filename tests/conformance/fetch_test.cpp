// Sources, and fetches from ranks that are doing something else.

#include <halay/holds.h>

#include <algorithm>
#include <future>
#include <stdexcept>

#include "support/text.h"
#include "tests/conformance/fixture.h"

namespace halay::test {
namespace {

using namespace std::chrono_literals;

std::string answer_of(int rank, std::size_t length) {
  std::string text(length, static_cast<char>(rank));
  for (std::size_t at = 0; at < length; at += 61) text[at] = static_cast<char>(at / 61 + rank);
  return text;
}

void meet_in(Runtime& runtime) {
  runtime.run({.signature = {.collective = Collective::Barrier}});
}

// The question is the answer's length.
std::shared_ptr<const Source> expose_text(Runtime& runtime) {
  auto source =
      std::make_shared<const Source>([rank = runtime.place().rank](std::string_view question) {
        if (question == "throw") throw std::runtime_error(concat("no luck on ", rank));
        return answer_of(rank, std::stoul(std::string(question)));
      });
  runtime.expose("text", source);
  meet_in(runtime);
  return source;
}

void expect_texts(Runtime& runtime, std::size_t length) {
  std::vector<int> others;
  for (int rank = runtime.place().size; rank-- > 0;) {
    if (rank != runtime.place().rank) others.push_back(rank);
  }
  const std::vector<std::string> answers = runtime.fetch(others, "text", std::to_string(length));
  ASSERT_EQ(answers.size(), others.size());
  for (std::size_t i = 0; i < others.size(); ++i)
    EXPECT_TRUE(answers[i] == answer_of(others[i], length)) << length << " from " << others[i];
}

CONFORMANCE_TEST(AllRanksFetchFromAllOthersOnSeveralThreads) {
  Runtime& own = runtime();
  const auto source = expose_text(own);
  const auto fetch_all = [&] {
    for (const std::size_t length : {0, 2048, 2049, 300'001}) expect_texts(own, length);
  };
  std::jthread second(fetch_all);
  fetch_all();
  second.join();
  meet_in(own);
}

CONFORMANCE_TEST(FetchesFromRanksThatAreIdleOrInAJoin) {
  const auto source = expose_text(runtime());
  if (rank() == size() / 2) expect_texts(runtime(), 100'000);
  broadcast_beside_halay("x", 0);
  if (rank() == 0) {
    std::this_thread::sleep_for(10ms);
    expect_texts(runtime(), 100'000);
  }
  runtime().join();
}

CONFORMANCE_TEST(FetchesFromRanksThatHaveShutDown) {
  if (GetParam() != Tuning::Default) return;
  const auto own = make_runtime(Settings::from_environment());
  const auto source = expose_text(*own);
  if (rank() == size() - 1) {
    // Once this fails, some rank has left.
    if (size() > 1) {
      EXPECT_TRUE(fails(ErrorCode::RankLeft, {}, [&] { meet_in(*own); }));
    }
    expect_texts(*own, 5);
    expect_texts(*own, 1'000'000);
  }
  own->shutdown();
  EXPECT_TRUE(fails(ErrorCode::InvalidUsage, {"shut down"}, [&] { expect_texts(*own, 1); }));
}

CONFORMANCE_TEST(KeepsFetchesApartFromSendsAndReceives) {
  const auto source = expose_text(runtime());
  // A process's first fetches have these tags.
  constexpr int kTags = 200;
  std::vector<std::int64_t> got(kTags, -1);
  const auto request = [&](Collective collective, int peer, int tag) {
    return Request{.signature = {.collective = collective, .dtype = DataType::Int64, .root = peer},
                   .tag = tag};
  };
  std::vector<Work> receives;
  for (int tag = 0; tag < kTags; ++tag) {
    Request receive = request(Collective::Receive, kAnyRank, tag);
    receive.output = &got[tag];
    receives.push_back(runtime().submit(receive));
  }
  expect_texts(runtime(), 8);
  meet_in(runtime());
  EXPECT_TRUE(std::ranges::none_of(receives, &Work::is_complete));
  meet_in(runtime());
  const std::int64_t value = rank();
  std::vector<Work> sends;
  for (int tag = 0; tag < kTags; ++tag) {
    Request send = request(Collective::Send, (rank() + 1) % size(), tag);
    send.input = &value;
    sends.push_back(runtime().submit(send));
  }
  for (Work& work : sends) work.wait();
  for (Work& work : receives) work.wait();
  EXPECT_EQ(std::ranges::count(got, (rank() + size() - 1) % size()), kTags);
}

CONFORMANCE_TEST(SaysWhyAFetchGetsNoAnswer) {
  auto source = expose_text(runtime());
  const auto ask = [](int peer, const char* name, const char* question) {
    return [=] { runtime().fetch(std::array{peer}, name, question); };
  };
  for (const int peer : {-1, rank(), size()})
    EXPECT_TRUE(fails(ErrorCode::InvalidArgument, {"no other rank"}, ask(peer, "text", "1")));
  if (size() == 1) return;
  const int next = (rank() + 1) % size();
  EXPECT_TRUE(fails(ErrorCode::InvalidUsage,
                    {"fetch \"other\"", concat("rank ", next), "no such source"},
                    ask(next, "other", "1")));
  EXPECT_TRUE(
      fails(ErrorCode::InvalidUsage, {concat("no luck on ", next)}, ask(next, "text", "throw")));
  expect_texts(runtime(), 1);
  meet_in(runtime());
  source.reset();
  meet_in(runtime());
  EXPECT_TRUE(fails(ErrorCode::InvalidUsage, {"no such source"}, ask(next, "text", "1")));
  meet_in(runtime());
}

CONFORMANCE_TEST(RunsOpsWhileASourceIsSlow) {
  if (GetParam() != Tuning::Default || size() != 3) return;
  const auto own = make_runtime(Settings::from_environment());
  std::promise<void> release;
  const auto source = std::make_shared<const Source>(
      [released = release.get_future().share()](std::string_view question) {
        released.wait();
        return std::string(question);
      });
  own->expose("slow", source);
  meet_in(*own);
  const std::string question(100'000, 'q');
  auto answers = std::async(std::launch::async, [&, next = (rank() + 1) % size()] {
    return own->fetch(std::array{next}, "slow", question);
  });
  for (int i = 0; i < 20; ++i) meet_in(*own);
  EXPECT_EQ(answers.wait_for(0s), std::future_status::timeout);
  meet_in(*own);
  release.set_value();
  EXPECT_TRUE(answers.get() == std::vector{question});
  own->shutdown();
}

CONFORMANCE_TEST(NamesTheRankWhoseAnswerNeverComes) {
  if (GetParam() != Tuning::Default || size() != 3) return;
  Settings settings = Settings::from_environment();
  settings.stall_shutdown_time = 500ms;
  settings.log_level = LogLevel::Error;
  const auto own = make_runtime(settings);
  std::promise<void> release;
  const auto source =
      std::make_shared<const Source>([released = release.get_future().share()](std::string_view) {
        released.wait();
        return std::string();
      });
  own->expose("stuck", source);
  broadcast_beside_halay("x", 0);
  if (rank() == 1) {
    EXPECT_TRUE(fails(ErrorCode::Timeout, {"fetch \"stuck\" has waited", "the answer of rank 2"},
                      [&] { own->fetch(std::array{2}, "stuck", ""); }));
  }
  broadcast_beside_halay("x", 0);
  release.set_value();
  own->shutdown();
}

CONFORMANCE_TEST(HoldsASourceUntilAllRanksHaveLetGo) {
  if (GetParam() != Tuning::Default) return;
  std::vector<int> ranks;
  for (int each = size(); each-- > 0;) ranks.push_back(each);
  auto source = expose_text(runtime());
  const std::weak_ptr<const Source> known = source;
  auto hold = hold_together(runtime(), "text", ranks, std::move(source));
  if (rank() != 0) hold.reset();
  runtime().join();
  if (rank() == 0) expect_texts(runtime(), 10);
  hold.reset();
  for (int i = 0; i < 10'000 && !known.expired(); ++i) std::this_thread::sleep_for(2ms);
  EXPECT_TRUE(known.expired());
}

}  // namespace
}  // namespace halay::test
