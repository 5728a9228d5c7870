#include "runtime/point_to_point/sources.h"

#include "runtime/core/wire.h"
#include "support/text.h"

namespace halay {
namespace {

constexpr std::string_view kNoSuchSource = "has no such source";
constexpr Duration kPatienceWithSource = std::chrono::seconds(2);

}  // namespace

std::string Sources::question_of(std::int64_t tag, std::string_view name,
                                 std::string_view question) {
  return Writer().put(Tag::Question, tag, name, question).take();
}

void Sources::expose(const std::string& name, std::weak_ptr<const Source> source) {
  const std::scoped_lock lock(mutex_);
  if (phase_ != Phase::Open) return;
  start_thread();
  std::erase_if(sources_, [](const auto& each) { return each.second.expired(); });
  sources_[name] = std::move(source);
  is_in_use_ = true;
}

void Sources::let_go(const std::string& name, std::vector<int> ranks,
                     std::shared_ptr<const void> held) {
  const std::scoped_lock lock(mutex_);
  if (phase_ != Phase::Open) return;
  start_thread();
  const int counter = ranks.front();
  Hold& hold = holds_[name];
  garbage_.push_back(std::exchange(hold.held, std::move(held)));
  hold.ranks = std::move(ranks);
  if (counter == rank_) {
    count_call(name);
    return;
  }
  output_.messages.push_back({counter, Writer().put(Tag::LetGo, name).take()});
  publish();
}

void Sources::count_call(const std::string& name) {
  Hold& hold = holds_[name];
  if (++hold.calls != hold.ranks.size()) return;
  for (const int rank : hold.ranks) {
    if (rank != rank_) output_.messages.push_back({rank, Writer().put(Tag::Free, name).take()});
  }
  publish();
  end_hold(name);
}

void Sources::end_hold(const std::string& name) {
  if (auto hold = holds_.extract(name)) garbage_.push_back(std::move(hold.mapped().held));
  changed_.notify_one();
}

void Sources::receive(int from, std::string_view bytes) {
  Reader in(bytes);
  const std::scoped_lock lock(mutex_);
  switch (in.get<Tag>()) {
    case Tag::Question: {
      Question question{from};
      in.fill(question.tag, question.name, question.text);
      ++open_questions_;
      if (!sources_.contains(question.name)) return refuse(question, std::string(kNoSuchSource));
      questions_.push_back(std::move(question));
      changed_.notify_one();
      return;
    }
    case Tag::LetGo: return count_call(in.get<std::string>());
    case Tag::Free: return end_hold(in.get<std::string>());
  }
}

void Sources::refuse(const Question& question, std::string reason) {
  output_.refusals.push_back({question.from, question.tag, std::move(reason)});
  publish();
}

void Sources::publish() {
  has_output_ = true;
  const OwnDoorbell::Use bell(*doorbell_);
  bell->ring(Doorbell::kCallers);
  bell->wake(Doorbell::kBackground);
}

Sources::Output Sources::flush() {
  const std::scoped_lock lock(mutex_);
  has_output_ = false;
  open_questions_ -= output_.refusals.size();
  return std::exchange(output_, {});
}

void Sources::retire(const Operation& answer) {
  const std::scoped_lock lock(mutex_);
  garbage_.push_back(std::move(answers_.extract(&answer).mapped()));
  --open_questions_;
  changed_.notify_one();
}

void Sources::start_thread() {
  if (thread_) return;
  thread_ =
      std::make_unique<Task<void>>("halay-source", [self = shared_from_this()] { self->run(); });
}

void Sources::run() {
  std::unique_lock lock(mutex_);
  while (phase_ == Phase::Open || (phase_ == Phase::Closed && !garbage_.empty())) {
    if (!garbage_.empty()) {
      auto garbage = std::exchange(garbage_, {});
      lock.unlock();
      garbage.clear();
      lock.lock();
    } else if (!questions_.empty()) {
      const Question question = std::move(questions_.front());
      questions_.pop_front();
      const std::weak_ptr<const Source> exposed = sources_[question.name];
      lock.unlock();
      answer(question, exposed);
      lock.lock();
    } else {
      changed_.wait(lock);
    }
  }
}

void Sources::answer(const Question& question, const std::weak_ptr<const Source>& exposed) {
  struct Answer {
    Operation send;
    Fetch fetch;
  };
  const auto made = std::make_shared<Answer>();
  std::string problem;
  try {
    if (const std::shared_ptr<const Source> source = exposed.lock()) {
      made->fetch.answer = (*source)(question.text);
    } else {
      problem = kNoSuchSource;
    }
  } catch (const std::exception& error) {
    problem = concat("cannot answer: ", error.what());
  } catch (...) {
    problem = "cannot answer: its source has thrown an unknown exception";
  }

  const std::string& bytes = made->fetch.answer;
  Operation& send = made->send;
  send.signature = {.collective = Collective::Send,
                    .dtype = DataType::UInt8,
                    .shape = {std::ssize(bytes)},
                    .root = question.from};
  send.first = {.input = reinterpret_cast<const std::byte*>(bytes.data()), .bytes = bytes.size()};
  send.tag = question.tag;
  send.fetch = &made->fetch;

  const std::scoped_lock lock(mutex_);
  if (phase_ != Phase::Open) return;
  if (!problem.empty()) return refuse(question, std::move(problem));
  answers_[&send] = made;
  output_.answers.push_back(&send);
  publish();
}

void Sources::close() {
  std::unique_lock lock(mutex_);
  phase_ = Phase::Closed;
  for (auto& [name, hold] : std::exchange(holds_, {})) garbage_.push_back(std::move(hold.held));
  for (auto& [send, answer] : std::exchange(answers_, {})) garbage_.push_back(std::move(answer));
  const std::unique_ptr<Task<void>> thread = std::move(thread_);
  lock.unlock();
  changed_.notify_one();
  if (thread && thread->is_done(kPatienceWithSource)) thread->take();
}

void Sources::abandon() {
  const std::scoped_lock lock(mutex_);
  if (phase_ == Phase::Open) phase_ = Phase::Abandoned;
  changed_.notify_one();
}

}  // namespace halay
