#pragma once

#include <halay/runtime.h>

#include "tests/jobs/scenario.h"

namespace halay::test {

/// The sum of rank + 1 over all ranks.
struct Total {
  explicit Total(const std::string& name = "", std::int64_t count = 1, const ProcessSet& set = {})
      : values(std::make_shared<std::vector<float>>(count, rank() + 1)),
        work(runtime().submit({.name = name,
                               .signature = {.shape = {count}, .op = Sum, .process_set = set.id()},
                               .input = values->data(),
                               .output = values->data(),
                               .owner = values})) {}

  float get() {
    work.wait();
    return values->back();
  }

  std::shared_ptr<std::vector<float>> values;
  Work work;
};

inline void say_sum(const std::string& name = "") {
  attempt(concat("rank ", rank()), [&] { say("rank ", rank(), " sum ", Total(name).get()); });
}

/// Those of the files of these names.
Scenarios ending_scenarios();
Scenarios membership_scenarios();
Scenarios store_scenarios();
Scenarios timeline_scenarios();

}  // namespace halay::test
