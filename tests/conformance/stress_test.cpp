// HALAY_STRESS_OPS and HALAY_STRESS_SEED choose the length and the program.

#include "runtime/core/launch_environment.h"
#include "tests/conformance/random_program.h"

namespace halay::test {
namespace {

CONFORMANCE_TEST(RunsRandomProgramsLikeTheReference) {
  const int seed = number_in("HALAY_STRESS_SEED").value_or(size());
  RandomProgram program(runtime(), seed * 3 + static_cast<int>(GetParam()));
  program.run(number_in("HALAY_STRESS_OPS").value_or(300));
}

}  // namespace
}  // namespace halay::test
