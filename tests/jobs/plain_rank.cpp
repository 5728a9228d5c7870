// A program that links no MPI, as a user's does. It says which libraries it has ended up with.

#include <dlfcn.h>
#include <fnmatch.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "tests/jobs/sum.h"
#include "tests/support/folder_store.h"

namespace halay::test {
namespace {

// The folders of the mapped files whose paths match a pattern of the shell's.
std::string folders_of(const char* pattern) {
  std::string folders;
  std::ifstream maps("/proc/self/maps");
  for (std::filesystem::path word; maps >> word;) {
    const std::string folder = word.parent_path().string() + ';';
    if (fnmatch(pattern, word.c_str(), 0) == 0 && folders.find(folder) == std::string::npos)
      folders += folder;
  }
  return folders.empty() ? "none;" : folders;
}

void report(Runtime& runtime) {
  std::vector<float> values(100'000, static_cast<float>(runtime.place().rank + 1));
  runtime.run({.signature = {.shape = {std::ssize(values)}, .op = Sum},
               .input = values.data(),
               .output = values.data()});
  say(runtime.place().size, " ranks over ", runtime.transport(), " sum ", values.back(), " MPI ",
      folders_of("*/libmpi.so*"), " UCX ", folders_of("*/libuc?.so*"));
}

void hello(const Arguments& /*arguments*/) {
  const auto own_handler = [](int) {};
  static_cast<void>(std::signal(SIGHUP, own_handler));
  std::filesystem::current_path("/");
  init();
  if (std::signal(SIGHUP, SIG_DFL) != own_handler) say("the handler is gone");
  report(runtime());
}

// `STARTS`: shuts down after the first, and then ends as Python's forked processes do.
void skip_exit_handlers(const Arguments& arguments) {
  hello({});
  shutdown();
  if (arguments.at(0) == "2") hello({});
  _exit(0);
}

// `STARTS`: ranks 0 and 2 meet that often, and then rank 0 tries again.
void outlast_a_member(const Arguments& arguments) {
  const std::string own = std::getenv("HALAYRUN_RANK");
  if (own == "1") return;
  for (int start = 0; start < std::stoi(arguments.at(0)); ++start) {
    init_among({.ranks = {0, 2}});
    report(runtime());
    shutdown();
  }
  if (own == "0") init_among({.ranks = {0, 2}});
}

// `FOLDER RANK SIZE`
void meet_in_folder(const Arguments& arguments) {
  std::filesystem::create_directories(arguments.at(0));
  Runtime runtime(Rendezvous{std::make_shared<FolderStore>(arguments.at(0)),
                             std::stoi(arguments.at(1)), std::stoi(arguments.at(2)),
                             std::chrono::seconds(20)});
  report(runtime);
}

// The same, as the launcher's rank.
void meet_as_launched(const Arguments& arguments) {
  meet_in_folder({arguments.at(0), std::getenv("PMIX_RANK"), arguments.at(1)});
}

// `LIBRARY [COMMAND]`: as mpi4py does, with a library whose symbols are not global.
void start_mpi_first(const Arguments& arguments) {
  void* const library = dlopen(arguments.at(0).c_str(), RTLD_NOW | RTLD_LOCAL);
  constexpr int kThreadMultiple = 3;
  int level = 0;
  reinterpret_cast<int (*)(int*, char***, int, int*)>(dlsym(library, "MPI_Init_thread"))(
      nullptr, nullptr, kThreadMultiple, &level);
  hello({});
  if (arguments.size() > 1) {
    // NOLINTNEXTLINE(bugprone-command-processor,cert-env33-c)
    say("the child has ended with ", std::system(arguments[1].c_str()));
    shutdown();
    hello({});
  }
  reinterpret_cast<int (*)()>(dlsym(library, "MPI_Finalize"))();
}

}  // namespace
}  // namespace halay::test

int main(int argc, char** argv) {
  using namespace halay::test;
  run_scenario({{"hello", hello},
                {"skip-exit-handlers", skip_exit_handlers},
                {"outlast-a-member", outlast_a_member},
                {"store", meet_in_folder},
                {"store-as-launched", meet_as_launched},
                {"own-mpi", start_mpi_first}},
               argc, argv);
}
