#include "support/shared_library.h"

#include <dlfcn.h>
#include <link.h>

#include <array>
#include <climits>
#include <cstdlib>
#include <vector>

namespace halay {

SharedLibrary open_library(const std::string& file, const Variables& defaults) {
  std::vector<std::string> added;
  for (const auto& [name, value] : defaults) {
    if (std::getenv(name.c_str()) == nullptr && setenv(name.c_str(), value.c_str(), 0) == 0)
      added.push_back(name);
  }
  void* const handle = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  const std::string problem = handle == nullptr ? dlerror() : "";
  for (const std::string& name : added) unsetenv(name.c_str());
  return {handle, problem};
}

std::filesystem::path own_library_folder() {
  static const char kInThisFile = 0;
  Dl_info ignored{};
  link_map* object = nullptr;
  dladdr1(&kInThisFile, &ignored, reinterpret_cast<void**>(&object), RTLD_DL_LINKMAP);
  // Unlike the library's name, its origin is absolute, and so survives a change of directory.
  std::array<char, PATH_MAX> origin{};
  const bool is_library = object != nullptr && *object->l_name != '\0';
  if (is_library && dlinfo(object, RTLD_DI_ORIGIN, origin.data()) == 0) return origin.data();
  std::error_code error;
  return std::filesystem::read_symlink("/proc/self/exe", error).parent_path().parent_path() / "lib";
}

// The libraries are then in PREFIX/lib/python3.N/site-packages/halay/lib.
std::filesystem::path in_python_environment(const std::filesystem::path& path) {
  std::error_code error;
  const std::filesystem::path packages =
      std::filesystem::weakly_canonical(own_library_folder(), error).parent_path().parent_path();
  if (!packages.filename().string().ends_with("-packages")) return {};
  return packages.parent_path().parent_path().parent_path() / path;
}

SharedLibrary open_module(const std::string& name) {
  const std::filesystem::path file = own_library_folder() / name;
  std::error_code error;
  // A program's search path also knows a folder such as lib64.
  return open_library(std::filesystem::exists(file, error) ? file.string() : name);
}

std::string file_of(const void* function) {
  Dl_info info{};
  if (dladdr(function, &info) == 0) return {};
  return std::filesystem::path(info.dli_fname).lexically_normal();
}

}  // namespace halay
