#include "runtime/transport/mpi/communicator.h"

#include <halay/error.h>

#include <array>
#include <numeric>
#include <thread>
#include <utility>

#include "runtime/core/launch_environment.h"
#include "support/backoff.h"
#include "support/text.h"

namespace halay::mpi {

void check(int code, const char* call) {
  if (code == MPI_SUCCESS) return;
  tell_launcher("broken");
  std::array<char, MPI_MAX_ERROR_STRING + 1> text{};
  int length = 0;
  if (MPI_Error_string(code, text.data(), &length) != MPI_SUCCESS) text = {'?'};
  throw Error(ErrorCode::Aborted, concat(call, " failed: ", text.data()));
}

bool test(std::span<MPI_Request> requests) {
  int done = 0;
  check(MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE),
        "MPI_Testall");
  return done != 0;
}

void wait(MPI_Request& request) {
  const Clock::time_point start = Clock::now();
  while (!test({&request, 1})) std::this_thread::sleep_for(polling_interval(Clock::now() - start));
}

Communicator::Communicator(MPI_Comm comm) : comm_(comm) {
  if (comm == MPI_COMM_NULL) return;
  check(MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  check(MPI_Comm_rank(comm, &rank_), "MPI_Comm_rank");
  check(MPI_Comm_size(comm, &size_), "MPI_Comm_size");
}

Communicator::Communicator(Communicator&& other) noexcept {
  *this = std::move(other);
}

Communicator& Communicator::operator=(Communicator&& other) noexcept {
  std::swap(comm_, other.comm_);
  std::swap(rank_, other.rank_);
  std::swap(size_, other.size_);
  return *this;
}

Communicator::~Communicator() {
  if (comm_ != MPI_COMM_NULL) MPI_Comm_free(&comm_);
}

Communicator Communicator::among(MPI_Comm comm, const std::vector<int>& ranks) {
  MPI_Group all = MPI_GROUP_NULL, chosen = MPI_GROUP_NULL;
  MPI_Comm part = MPI_COMM_NULL;
  check(MPI_Comm_group(comm, &all), "MPI_Comm_group");
  check(MPI_Group_incl(all, static_cast<int>(ranks.size()), ranks.data(), &chosen),
        "MPI_Group_incl");
  check(MPI_Comm_create_group(comm, chosen, 0, &part), "MPI_Comm_create_group");
  check(MPI_Group_free(&chosen), "MPI_Group_free");
  check(MPI_Group_free(&all), "MPI_Group_free");
  return Communicator(part);
}

Communicator Communicator::duplicate() const {
  return comm_ == MPI_COMM_NULL ? Communicator() : duplicate(comm_);
}

Communicator Communicator::duplicate(MPI_Comm comm) {
  MPI_Comm copy = MPI_COMM_NULL;
  MPI_Request request = MPI_REQUEST_NULL;
  check(MPI_Comm_idup(comm, &copy, &request), "MPI_Comm_idup");
  wait(request);
  return Communicator(copy);
}

Communicator Communicator::split(int color) const {
  if (comm_ == MPI_COMM_NULL) return {};
  MPI_Comm part = MPI_COMM_NULL;
  check(MPI_Comm_split(comm_, color < 0 ? MPI_UNDEFINED : color, rank_, &part), "MPI_Comm_split");
  return Communicator(part);
}

Communicator Communicator::machine() const {
  if (size_ == 1) return {};
  MPI_Comm shared = MPI_COMM_NULL;
  check(MPI_Comm_split_type(comm_, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &shared),
        "MPI_Comm_split_type");
  return Communicator(shared);
}

void Communicator::barrier() const {
  if (size_ == 1) return;
  MPI_Request request = MPI_REQUEST_NULL;
  check(MPI_Ibarrier(comm_, &request), "MPI_Ibarrier");
  wait(request);
}

bool Communicator::any(bool own) const {
  if (size_ == 1) return own;
  int vote = own ? 1 : 0;
  MPI_Request request = MPI_REQUEST_NULL;
  check(MPI_Iallreduce(MPI_IN_PLACE, &vote, 1, MPI_INT, MPI_LOR, comm_, &request),
        "MPI_Iallreduce");
  wait(request);
  return vote != 0;
}

std::vector<std::string> Communicator::allgather(const std::string& bytes) const {
  if (size_ == 1) return {bytes};
  const int count = static_cast<int>(bytes.size());
  std::vector<int> counts(size_), offsets(size_);
  MPI_Request request = MPI_REQUEST_NULL;
  check(MPI_Iallgather(&count, 1, MPI_INT, counts.data(), 1, MPI_INT, comm_, &request),
        "MPI_Iallgather");
  wait(request);

  std::exclusive_scan(counts.begin(), counts.end(), offsets.begin(), 0);
  std::string all(offsets.back() + counts.back(), '\0');
  check(MPI_Iallgatherv(bytes.data(), count, MPI_BYTE, all.data(), counts.data(), offsets.data(),
                        MPI_BYTE, comm_, &request),
        "MPI_Iallgatherv");
  wait(request);

  std::vector<std::string> parts(size_);
  for (int rank = 0; rank < size_; ++rank) parts[rank] = all.substr(offsets[rank], counts[rank]);
  return parts;
}

}  // namespace halay::mpi
