// Ranks that meet through a store: `store-NAME FOLDER RANK SIZE [TIMEOUT_MS]`.

#include <fcntl.h>
#include <mpi.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <thread>

#include "tests/jobs/sum.h"
#include "tests/support/folder_store.h"

namespace halay::test {
namespace {

Rendezvous rendezvous_in(const std::string& folder, int rank, int size) {
  std::filesystem::create_directories(folder);
  return {std::make_shared<FolderStore>(folder), rank, size, std::chrono::seconds(20)};
}

Rendezvous rendezvous_of(const Arguments& arguments) {
  Rendezvous own =
      rendezvous_in(arguments.at(0), std::stoi(arguments.at(1)), std::stoi(arguments.at(2)));
  if (arguments.size() > 3) own.timeout = std::chrono::milliseconds(std::stoi(arguments[3]));
  return own;
}

float sum_on(Runtime& runtime, std::int64_t count = 1) {
  const auto values = std::make_shared<std::vector<float>>(count, runtime.place().rank + 1);
  runtime.run({.signature = {.shape = {count}, .op = Sum},
               .input = values->data(),
               .output = values->data(),
               .owner = values});
  return values->back();
}

void say_hello_on(Runtime& runtime) {
  int has_mpi = 0;
  MPI_Initialized(&has_mpi);
  say("rank ", runtime.place().rank, " of ", runtime.place().size, " on ", runtime.cpu_backend(),
      " over ", runtime.transport(), has_mpi != 0 ? " with" : " without", " MPI sum ",
      sum_on(runtime, 100'000));
}

// The runtime is left to the process's exit.
void store_hello(const Arguments& arguments) {
  attempt("the start", [&] {
    static auto* const runtime = new Runtime(rendezvous_of(arguments));
    say_hello_on(*runtime);
  });
}

std::string describe_process() {
  const auto count = [](const char* folder) {
    return std::distance(std::filesystem::directory_iterator(folder), {});
  };
  std::string text =
      concat(count("/proc/self/fd"), " files, ", count("/proc/self/task"), " threads");
  for (const int signal : {SIGHUP, SIGSEGV, SIGBUS, SIGILL, SIGFPE}) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler != SIG_DFL) text += concat(", a handler for signal ", signal);
  }
  return text;
}

int count_inheritable_files() {
  int count = 0;
  for (int file = 0; file < 256; ++file) count += fcntl(file, F_GETFD) == 0 ? 1 : 0;
  return count;
}

// Twice, and each time with two runtimes at once.
void store_again(const Arguments& arguments) {
  const std::string before = describe_process();
  const int inheritable = count_inheritable_files();
  for (int round = 0; round < 2; ++round) {
    Runtime first(rendezvous_of(arguments)), second(rendezvous_of(arguments));
    say_hello_on(second);
    say_hello_on(first);
    if (count_inheritable_files() != inheritable) say("a program would inherit files");
  }
  say(describe_process() == before ? "as before" : before + " became " + describe_process());
}

// The last rank dies, and leaves a child that holds whatever a fork inherits.
void store_kill(const Arguments& arguments) {
  Runtime runtime(rendezvous_of(arguments));
  say_hello_on(runtime);
  if (runtime.place().rank == runtime.place().size - 1) {
    const pid_t child = fork();
    if (child == 0) {
      std::this_thread::sleep_for(std::chrono::seconds(20));
      _exit(0);
    }
    say("child ", child);
    static_cast<void>(raise(SIGKILL));
  }
  try {
    sum_on(runtime);
  } catch (const Error& error) {
    say(error.code() == ErrorCode::Aborted ? "aborted: " : "other: ", error.reason());
  }
}

// Runs until it fails.
void store_loop(const Arguments& arguments) {
  Runtime runtime(rendezvous_of(arguments));
  say_hello_on(runtime);
  attempt("the loop", [&] {
    while (true) sum_on(runtime, 1 << 20);
  });
}

// Each rank forks a child, and the children form a job in reverse order.
void store_fork(const Arguments& arguments) {
  const Rendezvous own = rendezvous_of(arguments);
  Runtime parents(own);
  for (const bool runs : {true, false}) {
    if (!runs) parents.shutdown();
    if (fork() == 0) {
      attempt("the child's start", [&] {
        static auto* const childs = new Runtime(
            rendezvous_in(arguments.at(0) + "/children", own.size - 1 - own.rank, own.size));
        say("child's sum ", sum_on(*childs));
      });
      attempt("the parent's runtime", [&] { sum_on(parents); });
      attempt("init()", [] { init(); });
      std::exit(0);
    }
    int status = -1;
    wait(&status);
    say("child's status ", status);
    if (runs) say_hello_on(parents);
  }
}

}  // namespace

Scenarios store_scenarios() {
  return {{"store-hello", store_hello},
          {"store-again", store_again},
          {"store-kill", store_kill},
          {"store-loop", store_loop},
          {"store-fork", store_fork}};
}

}  // namespace halay::test
