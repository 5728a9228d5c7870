#include <numeric>

#include "runtime/transport/mpi/module/connection.h"

namespace halay::mpi {
namespace {

class MpiBootstrap final : public Bootstrap {
 public:
  explicit MpiBootstrap(std::shared_ptr<Communicator> comm) : comm_(std::move(comm)) {}

  int rank() const override { return comm_->rank(); }
  int size() const override { return comm_->size(); }

  std::vector<std::string> allgather(const std::string& bytes,
                                     Clock::time_point deadline) override {
    const auto buffers = std::make_shared<Buffers>();
    auto& [counts, offsets, all] = *buffers;
    MPI_Request request = MPI_REQUEST_NULL;
    const auto finish = [&] {
      if (wait(request, deadline)) return;
      keep_until_complete(request, buffers);
      comm_->never_free();
      throw_setup_timeout();
    };

    counts.assign(size(), static_cast<int>(bytes.size()));
    check(
        MPI_Iallgather(MPI_IN_PLACE, 0, MPI_INT, counts.data(), 1, MPI_INT, comm_->get(), &request),
        "MPI_Iallgather");
    finish();

    offsets.resize(size());
    std::exclusive_scan(counts.begin(), counts.end(), offsets.begin(), 0);
    all.resize(offsets.back() + counts.back());
    all.replace(offsets[rank()], bytes.size(), bytes);
    check(MPI_Iallgatherv(MPI_IN_PLACE, 0, MPI_BYTE, all.data(), counts.data(), offsets.data(),
                          MPI_BYTE, comm_->get(), &request),
          "MPI_Iallgatherv");
    finish();

    std::vector<std::string> parts(size());
    for (int peer = 0; peer < size(); ++peer) parts[peer] = all.substr(offsets[peer], counts[peer]);
    return parts;
  }

 private:
  struct Buffers {
    std::vector<int> counts, offsets;
    std::string all;
  };

  std::shared_ptr<Communicator> comm_;
};

}  // namespace

std::unique_ptr<Bootstrap> make_bootstrap(std::shared_ptr<Communicator> comm) {
  return std::make_unique<MpiBootstrap>(std::move(comm));
}

}  // namespace halay::mpi
