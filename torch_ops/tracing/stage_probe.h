#pragma once

namespace halay::detail {

/// The calling thread has asked for an op's future. If it is within a backward pass, as DDP's
/// reducer is, the timeline takes that pass's final callbacks for a wait.
void expect_future_wait();

}  // namespace halay::detail
