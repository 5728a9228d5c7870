#pragma once

#include <optional>

#include "runtime/core/membership.h"
#include "runtime/transport/bootstrap.h"

namespace halay {

/// Every rank must call it. Takes the settings from the environment unless they are given. If any
/// rank's are bad, or ranks differ, all of them throw the same InvalidSetting.
Membership agree_on_membership(const JobConnection& job, const std::optional<Settings>& given);

}  // namespace halay
