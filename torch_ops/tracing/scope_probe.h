#pragma once

namespace halay::detail {

/// Until the timeline ends, it gets what torch and the script announce with record_function():
/// the steps of torch.optim, the batches of a DataLoader, and the script's own spans.
void watch_user_scopes();

}  // namespace halay::detail
