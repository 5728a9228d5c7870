#pragma once

#include <optional>

#include "runtime/core/membership.h"
#include "runtime/transport/bootstrap.h"

namespace halay {

/// Every rank must call it. Takes the settings from the environment unless they are given. If any
/// rank's are bad, or ranks differ, all of them throw the same InvalidSetting.
Membership agree_on_membership(const JobConnection& job, const std::optional<Settings>& given);

/// That of `ranks`, which include this one, as a subgroup. It involves no other rank.
Membership membership_among(const Membership& job, const std::vector<int>& ranks);

}  // namespace halay
