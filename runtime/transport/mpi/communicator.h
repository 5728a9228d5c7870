#pragma once

#include <mpi.h>

#include <span>
#include <string>
#include <vector>

namespace halay::mpi {

/// Throws Aborted, naming `call`, unless `code` is MPI_SUCCESS.
void check(int code, const char* call);

/// Whether all of `requests` have completed. Never blocks.
bool test(std::span<MPI_Request> requests);

/// Waits for one request, and sleeps while it does, which MPI's own waits do not.
void wait(MPI_Request& request);

/// Owns an MPI communicator on which errors are returned. The default one is a world of one that
/// needs no MPI. Except for the queries, every member must make each call.
class Communicator {
 public:
  Communicator() = default;
  Communicator(Communicator&& other) noexcept;
  Communicator& operator=(Communicator&& other) noexcept;
  ~Communicator();

  /// A private duplicate of one of the application's.
  static Communicator duplicate(MPI_Comm comm);

  /// The same for only these of its ranks, in this order. The others do not call it.
  static Communicator among(MPI_Comm comm, const std::vector<int>& ranks);

  Communicator duplicate() const;

  /// The members that gave the same `color`, in their present order. A negative one opts out.
  Communicator split(int color) const;

  /// The members that can share memory with this one, in their present order.
  Communicator machine() const;

  void barrier() const;

  /// Whether any member gave true.
  bool any(bool own) const;

  /// Every member's bytes, by rank.
  std::vector<std::string> allgather(const std::string& bytes) const;

  MPI_Comm get() const { return comm_; }
  int rank() const { return rank_; }
  int size() const { return size_; }

 private:
  explicit Communicator(MPI_Comm comm);

  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 1;
};

}  // namespace halay::mpi
