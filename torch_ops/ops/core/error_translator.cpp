#include "torch_ops/ops/core/error_translator.h"

#include <atomic>

namespace halay::detail {
namespace {

std::atomic<void (*)(const Error&)> error_translator = nullptr;

}  // namespace

void set_error_translator(void (*translator)(const Error&)) {
  error_translator = translator;
}

void translate_error(const Error& error) {
  if (const auto translator = error_translator.load()) translator(error);
}

}  // namespace halay::detail
