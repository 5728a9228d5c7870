#pragma once

// What becomes of a request before the negotiation, and of the decision after it, for any
// collective.

#include "runtime/collectives/rules.h"

namespace halay {

/// Throws InvalidArgument unless a request with valid arguments has the buffers that it needs.
void check_buffers(const Request& request, const Group& members);

/// Sets every field that an earlier op of this name may have left.
void fill_operation(const Request& request, const Group& members, Operation& operation);

/// Why a decided op cannot do without the ranks that have joined. The same on all ranks.
std::optional<Error> object_to_absence(const Operation& operation);

/// One tensor of a settled op.
void fill_agreed(Operation& operation, std::size_t index, AgreedTensor& agreed);

}  // namespace halay
