#include "runtime/negotiation/notes.h"

#include <algorithm>

namespace halay {
namespace {

// Which notes follow.
constexpr int kHasAbsent = 1, kHasLatest = 2, kHasCargo = 4;

}  // namespace

void Notes::add_absent(const std::vector<int>& ranks) {
  if (ranks.empty()) return;
  absent.insert(absent.end(), ranks.begin(), ranks.end());
  std::ranges::sort(absent);
}

void Notes::take(Notes& other) {
  if (other.empty()) return;
  add_absent(other.absent);
  if (other.latest.time > latest.time) latest = other.latest;
  cargo.take(other.cargo);
  other.clear();
}

void Notes::write(Writer& out, const Cargo::Route& route) const {
  const int bits = (absent.empty() ? 0 : kHasAbsent) | (latest.rank < 0 ? 0 : kHasLatest) |
                   (cargo.empty() ? 0 : kHasCargo);
  out.put(bits);
  if ((bits & kHasAbsent) != 0) out.put(absent);
  if ((bits & kHasLatest) != 0) out.put(latest.rank, latest.time);
  if ((bits & kHasCargo) != 0) cargo.write(out, route);
}

void Notes::read(Reader& in) {
  const int bits = in.get<int>();
  if ((bits & kHasAbsent) != 0) in.fill(absent);
  if ((bits & kHasLatest) != 0) in.fill(latest.rank, latest.time);
  if ((bits & kHasCargo) != 0) cargo.read(in);
}

}  // namespace halay
