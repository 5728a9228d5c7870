#pragma once

#include <halay/store.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <utility>

namespace halay::test {

/// A store with a file for each key.
class FolderStore final : public KeyValueStore {
 public:
  explicit FolderStore(std::filesystem::path folder) : folder_(std::move(folder)) {}

  void set(const std::string& key, const std::string& value) override {
    const std::filesystem::path draft = folder_ / std::to_string(gettid());
    std::ofstream(draft) << value;
    std::filesystem::rename(draft, file_of(key));
  }

  std::optional<std::string> find(const std::string& key) override {
    const std::ifstream file(file_of(key));
    if (!file) return std::nullopt;
    std::ostringstream value;
    value << file.rdbuf();
    return value.str();
  }

 private:
  std::filesystem::path file_of(std::string key) const {
    std::ranges::replace(key, '/', '.');
    return folder_ / key;
  }

  std::filesystem::path folder_;
};

}  // namespace halay::test
