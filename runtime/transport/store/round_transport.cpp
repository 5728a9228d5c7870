#include "runtime/transport/store/round_transport.h"

#include "runtime/elastic/assignments.h"

namespace halay {

void RoundTransport::check_among(std::span<const int> ranks) {
  elastic::require_live_round(round_);
  plain_->check_among(ranks);
}

void RoundTransport::sleep(Duration limit) {
  elastic::require_live_round(round_);
  plain_->sleep(limit);
}

void RoundTransport::abort() noexcept {
  was_aborted_ = true;
  plain_->abort();
}

}  // namespace halay
