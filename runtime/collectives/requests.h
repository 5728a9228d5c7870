#pragma once

// What each collective makes of a request before the negotiation, and of the decision after it.
// The negotiation itself treats them all alike.

#include "runtime/collectives/fusion.h"
#include "runtime/collectives/operation.h"

namespace halay {

/// These throw InvalidArgument unless a request that has passed check_request() has what it needs.
void check_splits(const Request& request, int size);
void check_buffers(const Request& request, const Group& team);

/// Sets every field that an earlier op of this name may have left.
void describe(const Request& request, const Group& team, Operation& operation);

/// Why a decided op cannot do without the ranks that have joined. The same on all ranks.
std::optional<Error> object_to_absence(const Operation& operation);

/// For an op whose ranks may differ in their rows: works out the sizes, and gets the outputs.
void settle_rows(Operation& operation);

/// One tensor of a settled op.
void fill_agreed(Operation& operation, std::size_t index, Agreed& agreed);

/// See Work::tally().
std::span<const std::uint64_t> tally_of(const Operation& operation);

}  // namespace halay
