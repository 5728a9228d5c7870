#pragma once

#include <span>

#include "launcher/base/strings.h"
#include "support/environment.h"

namespace halay::launcher {

/// One of horovodrun's flags that tune a job or choose its kind, and what Halay makes of it.
struct HorovodFlag {
  enum class Value { Switch, Count, Number, Range, Text };
  enum class Action { Sets, Chooses, Elastic, Ignored, Refused };

  std::string_view flags;  ///< Separated by commas. Those after a '!' turn a switch off.
  std::string_view key;    ///< In the config file, as "section.name", if it can be there.
  Value value;
  Action action;
  std::string_view text;  ///< What it does, or why it is ignored or refused.
  std::string_view setting = {};
  std::string (*convert)(const std::string&) = nullptr;
};

std::span<const HorovodFlag> horovod_flags();

struct FlagValue {
  const HorovodFlag* definition;
  std::string value;   ///< "1" or "0" for a switch.
  std::string source;  ///< The flag as typed, or the place in a file.
};

/// The values in a config file of horovodrun's. Adds a note for each unknown key.
std::vector<FlagValue> read_config_file(const std::string& path, StringList& notes);

/// The HALAY_* variables for `values`. If a flag is given twice, the last value counts. Adds a note
/// for each flag without effect. Throws Failure for a bad value, or for a feature that Halay lacks.
Variables settings_from_flags(const std::vector<FlagValue>& values, bool is_elastic,
                              StringList& notes);

/// Who starts the ranks: mpirun for --mpi, and halayrun itself for --gloo.
enum class Controller { Any, Mpi, Direct };

/// What the last of those flags among `values` asks for.
Controller controller_from_flags(const std::vector<FlagValue>& values);

}  // namespace halay::launcher
