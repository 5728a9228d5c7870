#pragma once

#include <memory>

#include "runtime/transport/transport.h"

namespace halay {

/// `plain` for a rank that has a supervisor. Its checks also fail once halayrun says that the job
/// has, and its errors give halayrun's account of the cause. It tells halayrun of lost peers, so
/// that this rank is not blamed for them. abort() also calls `on_abort`.
std::shared_ptr<Transport> make_supervised_transport(std::shared_ptr<Transport> plain,
                                                     void (*on_abort)());

}  // namespace halay
