#pragma once

#include <stdexcept>
#include <string>

namespace halay {

/// Why a call failed. After the first four the runtime is still usable and no buffer was written.
enum class ErrorCode {
  InvalidArgument,  ///< This rank refused the call; the other ranks never heard of it.
  InvalidUsage,     ///< A call at the wrong time: before init(), with a name in use, during a join.
  InvalidSetting,   ///< init() met a bad setting, or ranks whose settings differ.
  Mismatch,         ///< Ranks described one tensor differently. All of them get this error.
  RankLeft,         ///< The op needs a rank that has shut down.
  Timeout,          ///< A stall reached its limit. Every pending and later op fails.
  Aborted,          ///< MPI, NCCL, CUDA or the system failed. Every pending and later op fails.
};

/// The base of everything that Halay throws.
class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& reason)
      : std::runtime_error(kPrefix + reason), code_(code) {}

  ErrorCode code() const noexcept { return code_; }

  /// what(), without the leading "halay: ".
  const char* reason() const noexcept { return what() + std::char_traits<char>::length(kPrefix); }

 private:
  static constexpr const char* kPrefix = "halay: ";
  ErrorCode code_;
};

}  // namespace halay
