#pragma once

// What the logs of worker_log.h say about a job.

#include <gtest/gtest.h>

#include <string>

namespace halay::test {

/// Succeeds if the job whose workers have logged to `folder` has ended as one process would have:
/// - All members of a round resumed with the same weights, and none fell behind its last commit.
/// - The steps that led to the final weights have each sample of each epoch exactly once, apart
///   from fewer repeats than ranks in an epoch's last step.
/// - One process gets those weights from those steps.
testing::AssertionResult has_trained_exactly(const std::string& folder);

}  // namespace halay::test
