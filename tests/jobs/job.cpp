#include "tests/jobs/job.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>

namespace halay::test {

using namespace std::chrono_literals;

Job::Job(const Words& command, const Words& settings, std::chrono::seconds limit)
    : deadline_(std::chrono::steady_clock::now() + limit), pid_(fork()) {
  if (pid_ < 0) throw std::runtime_error("cannot fork");
  if (pid_ > 0) return;
  Words words{"env", "-u", "OMP_NUM_THREADS", "-u", "MKL_NUM_THREADS", "-C", folder_.path()};
  words.insert(words.end(), settings.begin(), settings.end());
  words.insert(words.end(), command.begin(), command.end());
  std::vector<char*> pointers;
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  const int log = open((folder_ / "output").c_str(), O_WRONLY | O_CREAT | O_APPEND, 0600);
  dup2(log, STDOUT_FILENO);
  dup2(log, STDERR_FILENO);
  execvp("env", pointers.data());
  _exit(127);
}

Job::~Job() {
  if (status_ >= 0) return;
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

bool Job::is_over() {
  int raw = 0;
  if (status_ < 0 && waitpid(pid_, &raw, WNOHANG) == pid_) {
    status_ = WIFEXITED(raw) ? WEXITSTATUS(raw) : 128 + WTERMSIG(raw);
  }
  if (status_ < 0 && std::chrono::steady_clock::now() > deadline_) {
    throw std::runtime_error("the job ran past its limit:\n" + read_file(folder_ / "output"));
  }
  return status_ >= 0;
}

int Job::status() {
  while (!is_over()) std::this_thread::sleep_for(10ms);
  return status_;
}

std::string Job::output() {
  status();
  return read_file(folder_ / "output");
}

void Job::await(const std::string& text) {
  for (bool over = false; !mentions(read_file(folder_ / "output"), {text}); over = is_over()) {
    if (over) throw std::runtime_error("the job ended without saying " + text + ":\n" + output());
    std::this_thread::sleep_for(10ms);
  }
}

int Job::await_number(const std::string& label) {
  await(label);
  const std::string text = read_file(folder_ / "output");
  return std::stoi(text.substr(text.find(label) + label.size()));
}

std::string Job::last_line() {
  const std::string all = '\n' + output();
  return all.substr(all.rfind('\n', all.size() - 2) + 1);
}

int Job::count(const std::string& text) {
  return static_cast<int>(numbers_after(text).size());
}

std::vector<double> Job::numbers_after(const std::string& label) {
  const std::string all = output();
  std::vector<double> numbers;
  for (auto at = all.find(label); at != std::string::npos; at = all.find(label, at + 1)) {
    numbers.push_back(std::strtod(all.c_str() + at + label.size(), nullptr));
  }
  return numbers;
}

bool runs_without_mpi() {
  return std::getenv("HALAY_TEST_WITHOUT_MPI") != nullptr;
}

Words halayrun_with(const Words& arguments) {
  Words words{HALAY_BIN "/halayrun"};
  if (runs_without_mpi()) words.emplace_back("--gloo");
  words.insert(words.end(), arguments.begin(), arguments.end());
  return words;
}

Words on_ranks(int ranks, const Words& command) {
  Words words = halayrun_with({"-np", std::to_string(ranks), "--no-tag-output"});
  words.insert(words.end(), command.begin(), command.end());
  return words;
}

Words under_mpirun(int ranks, const Words& command) {
  Words words{HALAY_MPIRUN, "--allow-run-as-root", "--oversubscribe", "-np", std::to_string(ranks)};
  words.insert(words.end(), command.begin(), command.end());
  return words;
}

std::string scenario_program() {
  const char* program = std::getenv("HALAY_TEST_SCENARIO");
  return program != nullptr ? program : HALAY_SCENARIO;
}

Words scenario(int ranks, const Words& arguments) {
  Words words = on_ranks(ranks, {scenario_program()});
  words.insert(words.end(), arguments.begin(), arguments.end());
  return words;
}

Words stall_limits(const std::string& timeout) {
  return {"HALAY_STALL_CHECK_TIME_SECONDS=0.5", "HALAY_STALL_SHUTDOWN_TIME_SECONDS=" + timeout};
}

bool is_running(pid_t pid) {
  const std::string stat = read_file("/proc/" + std::to_string(pid) + "/stat");
  return !stat.empty() && stat.find(") Z") == std::string::npos;
}

bool soon(const std::function<bool()>& condition, std::chrono::seconds limit) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(10ms);
  }
  return true;
}

testing::AssertionResult succeeds(Job& job, std::initializer_list<std::string_view> parts) {
  if (job.status() == 0) return mentions(job.output(), parts);
  return testing::AssertionFailure() << "the job ended with " << job.status() << ":\n"
                                     << job.output();
}

}  // namespace halay::test
