#pragma once

#include <halay/runtime.h>

#include <array>
#include <optional>
#include <string_view>

#include "runtime/core/tree.h"

namespace halay {

enum class TransportKind { Mpi, Threads, Socket, Ucx };

/// As Runtime::cpu_backend() spells it: "mpi", or "shm+mpi" beside shared memory.
inline std::string_view name_of(TransportKind kind, bool beside_shm = false) {
  constexpr std::array<std::string_view, 4> kNames{"shm+mpi", "shm+threads", "shm+socket",
                                                   "shm+ucx"};
  const std::string_view both = kNames.at(static_cast<std::size_t>(kind));
  return beside_shm ? both : both.substr(both.find('+') + 1);
}

/// Who is in the job, where, and with which settings.
struct Membership {
  Settings settings;  ///< Its `chunk_bytes` is the size that was chosen.
  Tree tree;
  Place place;
  std::string host_name;
  int machine;   ///< The lowest rank on this one, which pretended hosts share.
  double cores;  ///< See Runtime::cores().
  TransportKind transport = TransportKind::Mpi;
  bool is_over_tcp = false;  ///< For some ranks, as far as they can tell.
  /// It writes into the timeline of another runtime, as a subgroup does.
  bool is_guest = false;
  bool is_subgroup = false;
  bool is_elastic = false;  ///< halayrun reports its failures, and another round may follow.
  /// Of an elastic worker on standby, which is alone but shows the program this place.
  std::optional<Place> likely_place{};

  const Place& shown_place() const { return likely_place ? *likely_place : place; }
};

}  // namespace halay
