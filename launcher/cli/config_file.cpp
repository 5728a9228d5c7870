// horovodrun's config file.

#include <yaml-cpp/depthguard.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>

#include "launcher/base/failure.h"
#include "launcher/base/strings.h"
#include "launcher/cli/horovod_flags.h"
#include "launcher/cli/input_file.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

class ConfigReader {
 public:
  ConfigReader(const std::string& path, StringList& notes) : path_(path), notes_(notes) {}

  std::vector<FlagValue> read() {
    try {
      const YAML::Node root = YAML::Load(read_text(path_, "config file"));
      for (const auto& [name, node] : entries(root, "the file")) {
        const std::string section = name.Scalar() + '.';
        const auto is_inside = [&](const HorovodFlag& definition) {
          return definition.key.starts_with(section);
        };
        if (std::ranges::none_of(horovod_flags(), is_inside)) {
          take(name.Scalar(), name, node);
          continue;
        }
        for (const auto& [inner, value] : entries(node, name.Scalar()))
          take(section + inner.Scalar(), inner, value);
      }
    } catch (const YAML::DeepRecursion& error) {
      throw Failure(kUsage, place(error.mark) + "it is nested too deeply");
    } catch (const YAML::Exception& error) {
      throw Failure(kUsage, place(error.mark) + "it is not YAML: " + error.msg);
    }
    return values_;
  }

 private:
  std::string place(const YAML::Mark& mark) const {
    return concat(path_, ':', mark.line + 1, ": ");
  }

  std::vector<std::pair<YAML::Node, YAML::Node>> entries(const YAML::Node& node,
                                                         const std::string& what) const {
    if (node.IsNull()) return {};
    if (node.IsMap()) return {node.begin(), node.end()};
    throw Failure(kUsage,
                  place(node.Mark()) + what + " must hold lines of the form \"name: value\"");
  }

  void take(const std::string& key, const YAML::Node& name, const YAML::Node& node) {
    const auto definition = std::ranges::find(horovod_flags(), key, &HorovodFlag::key);
    if (key.empty() || definition == horovod_flags().end()) {
      notes_.push_back(place(name.Mark()) + quote(key) + " is unknown, and has no effect.");
      return;
    }
    if (node.IsNull()) return;
    const auto bad = [&](std::string_view wanted) {
      return Failure(kUsage, concat(place(name.Mark()), key, " must be ", wanted));
    };
    std::string text = node.Scalar();
    if (definition->value == HorovodFlag::Value::Range && !node.IsScalar()) {
      if (!node.IsSequence() || node.size() != 2) throw bad("two numbers, as [10, 100]");
      text = concat(node[0].Scalar(), ' ', node[1].Scalar());
    } else if (!node.IsScalar()) {
      throw bad("a single value");
    }
    FlagValue given{&*definition, text, concat(key, " (", path_, ':', name.Mark().line + 1, ')')};
    if (key == "controller") {
      const std::string controller = lower_case(given.value);
      if (controller != "mpi" && controller != "gloo") throw bad("mpi or gloo");
      given.value = controller == "gloo" ? "1" : "0";
    } else if (definition->value == HorovodFlag::Value::Switch && given.value != "0" &&
               given.value != "1") {
      bool on = false;
      if (!YAML::convert<bool>::decode(node, on)) throw bad("true or false");
      given.value = on ? "1" : "0";
    }
    values_.push_back(std::move(given));
  }

  const std::string& path_;
  StringList& notes_;
  std::vector<FlagValue> values_;
};

}  // namespace

std::vector<FlagValue> read_config_file(const std::string& path, StringList& notes) {
  return ConfigReader(path, notes).read();
}

}  // namespace halay::launcher
