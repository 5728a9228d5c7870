#pragma once

#include <list>

#include "launcher/base/descriptor.h"
#include "tests/jobs/job.h"

namespace halay::test {

/// An Open MPI, with the scenarios built for it, or none.
struct Mpi {
  std::string name, mpirun, scenario;
  bool is_used = true;  ///< If not, halayrun gets --gloo.

  friend std::ostream& operator<<(std::ostream& out, const Mpi& mpi) { return out << mpi.name; }
};

/// That of the build, and Debian's 4.1 if the build has found it.
std::vector<Mpi> all_mpis();

/// Tests with it are not listed one by one. CMakeLists.txt says which of them run.
Mpi no_mpi();

/// Both of the above.
std::vector<Mpi> all_launchers();

/// The hosts testhost1 to 3 at 10.77.0.1 to 3: network namespaces, each with an sshd. They exist
/// only in a view of the file system that this process has to itself, so tests can run side by
/// side.
class Testbed : public testing::TestWithParam<Mpi> {
 protected:
  void SetUp() override;
  void TearDown() override;

  /// Skips the test unless the machine `has` what it needs. In CI that is a failure.
  static void require(bool has, const std::string& what);

  /// A command that runs `command` on a host.
  static Words on_host(int host, const Words& command);

  static bool has_mpi() { return GetParam().is_used; }

  /// As the scenario "hello" names the back end of a job on several hosts.
  static std::string backend() { return has_mpi() ? "shm+mpi with MPI" : "shm+ucx without MPI"; }

  /// `halayrun ARGUMENTS...` on the first host.
  Words halayrun(const Words& arguments) const;

  /// Runs a script that must succeed, and returns its output.
  static std::string shell(const std::string& script);

  /// The same on a host, with the mounts that its sshd has.
  std::string shell_on(int host, const std::string& script) const;

  /// Starts a program that runs until the test ends.
  Job& serve(int host, const Words& command);

  /// Those on a host, but for the ones that serve() has started.
  std::vector<pid_t> processes_on(int host) const;

  testing::AssertionResult nothing_is_left(
      std::chrono::seconds limit = std::chrono::seconds(10)) const;

  Scratch folder;

 private:
  launcher::Descriptor old_view_, old_folder_;
  std::list<Job> servers_;
};

}  // namespace halay::test
