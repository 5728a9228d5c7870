#include "tests/elastic/history.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "support/text.h"
#include "tests/elastic/model.h"

namespace halay::test {
namespace {

template <typename... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) throw std::runtime_error(concat(parts...));
}

// The state after so many steps, the last of which was in that round.
struct Point {
  std::int64_t round = 0, steps = 0;

  auto operator<=>(const Point&) const = default;
};

struct Step {
  std::int64_t parent = 0, epoch = 0;
  int ranks = 0;
  std::vector<int> samples;  // Of all ranks.
};

struct Snapshot {
  std::int64_t steps = 0;
  std::uint64_t hash = 0;

  bool operator==(const Snapshot&) const = default;
};

class History {
 public:
  void read(const std::filesystem::path& log) {
    std::ifstream file(log);
    committed_ = 0;
    for (std::string line; std::getline(file, line);) {
      std::istringstream words(line);
      std::string kind;
      words >> kind;
      if (kind == "start") read_start(words);
      if (kind == "resume") read_resume(words, log.filename());
      if (kind == "step") read_step(words);
      if (kind == "commit") words >> ignored_ >> committed_;
      if (kind == "done") read_done(words);
    }
  }

  void replay() const {
    require(last_.has_value(), "no worker has finished");
    std::vector<const Step*> chain;
    for (Point point = last_.value_or(Point{}); point.steps > 0; --point.steps) {
      const auto step = steps_.find(point);
      require(step != steps_.end(), "nobody made step ", point.steps, " in round ", point.round);
      chain.push_back(&step->second);
      point.round = step->second.parent;
    }
    std::ranges::reverse(chain);
    check_samples(chain);

    std::vector<std::uint64_t> weights(weights_);
    fill_weights(weights, 0);
    for (const Step* step : chain) apply_samples(weights, step->epoch, step->samples, true);
    require(fingerprint(weights) == final_hash_, "after ", chain.size(),
            " steps, the weights are not those of one process");
  }

 private:
  void read_start(std::istream& words) {
    words >> ignored_ >> ignored_ >> ignored_ >> ignored_ >> weights_ >> samples_;
  }

  void read_resume(std::istream& words, const std::string& log) {
    int round = 0;
    Snapshot state;
    words >> round >> ignored_ >> ignored_ >> ignored_ >> state.steps >> state.hash;
    require(resumed_.try_emplace(round, state).first->second == state, "the members of round ",
            round, " have resumed with different states");
    require(state.steps >= committed_, log, ": round ", round, " has gone back to step ",
            state.steps, ", although step ", committed_, " was committed");
    committed_ = state.steps;
  }

  void read_step(std::istream& words) {
    Point point;
    words >> point.round >> point.steps;
    Step& step = steps_[point];
    ++step.ranks;
    words >> step.parent >> ignored_ >> step.epoch;
    for (int sample = 0; words >> sample;) step.samples.push_back(sample);
  }

  void read_done(std::istream& words) {
    Point point;
    std::uint64_t hash = 0;
    words >> ignored_ >> ignored_ >> ignored_ >> point.steps >> point.round >> hash;
    require(!last_ || (last_ == point && hash == final_hash_), "the workers have ended apart");
    last_ = point;
    final_hash_ = hash;
  }

  void check_samples(const std::vector<const Step*>& chain) const {
    require(!chain.empty(), "no step was made");
    std::vector<std::vector<int>> counts(chain.back()->epoch + 1, std::vector<int>(samples_));
    for (std::size_t i = 0; i < chain.size(); ++i) {
      const Step& step = *chain[i];
      const bool is_last = i + 1 == chain.size() || chain[i + 1]->epoch != step.epoch;
      int padding = is_last ? step.ranks - 1 : 0;
      for (const int sample : step.samples) {
        int& count = counts.at(step.epoch).at(sample);
        if (count == 0 || padding-- <= 0) ++count;
      }
    }
    for (std::size_t epoch = 0; epoch < counts.size(); ++epoch) {
      for (int sample = 0; sample < samples_; ++sample) {
        require(counts[epoch][sample] == 1, "sample ", sample, " of epoch ", epoch,
                " was committed ", counts[epoch][sample], " times");
      }
    }
  }

  std::int64_t ignored_ = 0;
  std::int64_t committed_ = 0;  // By the worker whose log is being read.
  int weights_ = 0, samples_ = 0;
  std::map<Point, Step> steps_;
  std::map<int, Snapshot> resumed_;  // By round.
  std::optional<Point> last_;
  std::uint64_t final_hash_ = 0;
};

}  // namespace

testing::AssertionResult has_trained_exactly(const std::string& folder) try {
  History history;
  for (const auto& file : std::filesystem::directory_iterator(folder)) {
    if (file.path().filename().string().starts_with("worker-")) history.read(file);
  }
  history.replay();
  return testing::AssertionSuccess();
} catch (const std::exception& error) {
  return testing::AssertionFailure() << error.what();
}

}  // namespace halay::test
