#include "python/binding/signal_deferral.h"

#include <csignal>

#include "torch_ops/ops/core/first_error.h"

namespace halay::python {
namespace {

// Keeps the process's own action, which a library may have put in front of Python's. Python first
// runs the handlers of pending signals, and changes nothing if one raises.
void set_handler(int signal, const py::object& handler) {
  struct sigaction action{};
  sigaction(signal, nullptr, &action);
  py::module_::import("_signal").attr("signal")(signal, handler);
  sigaction(signal, &action, nullptr);
}

}  // namespace

void SignalDeferral::begin() {
  if (std::exchange(has_begun_, true)) return;
  const py::gil_scoped_acquire gil;
  const py::object main_thread = py::module_::import("threading").attr("main_thread")();
  if (main_thread.attr("ident").cast<unsigned long>() != PyThread_get_thread_ident()) return;
  const py::cpp_function note([this](int signal, py::handle) { arrived_.push_back(signal); });
  const py::object handler_of = py::module_::import("_signal").attr("getsignal");
  for (int signal = 1; signal < NSIG; ++signal) {
    py::object handler = handler_of(signal);
    if (PyCallable_Check(handler.ptr()) == 0) continue;
    set_handler(signal, note);
    handlers_.emplace_back(signal, std::move(handler));
  }
}

void SignalDeferral::end() {
  if (!std::exchange(has_begun_, false)) return;
  const py::gil_scoped_acquire gil;
  const auto handlers = std::exchange(handlers_, {});
  detail::FirstError error;
  for (std::size_t restored = 0; restored < handlers.size();) {
    error.attempt([&] {
      set_handler(handlers[restored].first, handlers[restored].second);
      ++restored;
    });
  }
  const py::object frame = py::module_::import("sys").attr("_getframe")();
  for (const int signal : std::exchange(arrived_, {})) {
    const auto found = std::ranges::find(handlers, signal, &std::pair<int, py::object>::first);
    error.attempt([&] { found->second(signal, frame); });
  }
  error.rethrow();
}

}  // namespace halay::python
