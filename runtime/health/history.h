#pragma once

#include <array>

#include "runtime/core/key.h"
#include "runtime/negotiation/negotiator.h"
#include "support/clock.h"
#include "support/text.h"

namespace halay {

/// The last ops that all ranks agreed on, for a user who asks why the job hangs.
class History {
 public:
  void add(const Round& round, Duration now) {
    for (std::size_t i = round.size() - std::min(round.size(), kLength); i < round.size(); ++i) {
      Entry& entry = entries_[added_++ % kLength];
      entry.name = shown_name(round[i]->key, round[i]->signature);
      entry.set = round[i]->signature.process_set;
      entry.collective = round[i]->signature.collective;
      last_ = now;
    }
  }

  std::string describe(Duration now) const {
    if (added_ == 0) return "It has run no collective yet.";
    std::string text =
        concat("Its last collectives, the newest first and ",
               std::chrono::floor<std::chrono::seconds>(now - last_).count(), " s ago:");
    for (std::size_t back = 1; back <= std::min(added_, kLength); ++back) {
      const Entry& entry = entries_[(added_ - back) % kLength];
      text += concat(kNewLine, "  ", format_op(entry.collective, entry.name, entry.set));
    }
    return text;
  }

 private:
  static constexpr std::size_t kLength = 8;

  struct Entry {
    std::string name;
    int set = 0;
    Collective collective{};
  };

  std::array<Entry, kLength> entries_;
  std::size_t added_ = 0;
  Duration last_{0};
};

}  // namespace halay
