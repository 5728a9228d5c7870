#include "tests/jobs/job.h"

namespace halay::test {
namespace {

// What the lint of includes says of `file` with that line, in a tree that has `header`.
std::string lint(const std::string& file, const std::string& line, const std::string& header) {
  const char* script = R"sh(mkdir -p "$(dirname "$1")" "$(dirname "$3")" && touch "$3" &&
                          echo "$2" >"$1" && python3 -B "$0" "$1")sh";
  const char* program = HALAY_SOURCE_DIR "/.ci/includes.py";
  Job job({"sh", "-c", script, program, file, line, header});
  EXPECT_EQ(job.status(), job.output().empty() ? 0 : 1);
  return job.output();
}

std::string lint(const std::string& file, const std::string& header) {
  return lint(file, "#include \"" + header + '"', header);
}

TEST(Lint, FailsOnAnIncludeAgainstTheOrderOfTheFolders) {
  EXPECT_EQ(lint("runtime/engine/a.cpp", "runtime/ipc/b.h"), "");
  EXPECT_TRUE(mentions(lint("runtime/ipc/a.cpp", "runtime/engine/b.h"), {"does not come before"}));
  EXPECT_TRUE(mentions(lint("torch_ops/nn/a.cpp", "runtime/core/b.h"), {"may not see"}));
  EXPECT_TRUE(mentions(lint("runtime/heap/a.cpp", "support/b.h"), {"no place in the order"}));
  EXPECT_TRUE(mentions(lint("runtime/engine/a.cpp", "#include <mpi.h>", "x"),
                       {"confined to other folders"}));
  EXPECT_TRUE(mentions(
      lint("timeline/record/a.cpp", "#include <halay/types.h>", "runtime/include/halay/types.h"),
      {"does not come before"}));
}

}  // namespace
}  // namespace halay::test
