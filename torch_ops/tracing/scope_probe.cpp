#include "torch_ops/tracing/scope_probe.h"

#include <algorithm>

#include "torch_ops/tracing/listener.h"
#include "torch_ops/tracing/script_inspector.h"

namespace halay::detail {
namespace {

constexpr std::size_t kLongestScopeName = 4096;

struct OpenScope : at::ObserverContext {
  virtual void end() = 0;
};

struct OpenUpdate final : OpenScope {
  void end() override { timeline::leave_plain_update(); }
};

struct OpenSpan final : OpenScope {
  OpenSpan(std::string_view name, timeline::Args args) : name(name), args(std::move(args)) {}
  void end() override { timeline::record_span(name, begin, std::move(args)); }

  std::string name;
  timeline::Args args;
  timeline::Progress begin = timeline::progress_now();
};

bool has_prefix_among(std::string_view name, std::initializer_list<std::string_view> prefixes) {
  return std::ranges::any_of(prefixes,
                             [&](std::string_view each) { return name.starts_with(each); });
}

Listener::Context open_scope(std::string_view name) {
  if (name.starts_with("Optimizer.step#"))
    return timeline::enter_plain_update() ? std::make_unique<OpenUpdate>() : nullptr;
  if (name.starts_with("enumerate(DataLoader)#")) {
    timeline::Args args;
    if (const ScriptInspector* inspector = script_inspector()) inspector->describe_loader(args);
    return std::make_unique<OpenSpan>("DataLoader", std::move(args));
  }
  // Each back end of torch.distributed reports its collectives under a name like "gloo:all_reduce".
  if (has_prefix_among(name, {"gloo:", "nccl:", "mpi:", "ucc:", "xccl:"})) {
    timeline::count_c10d_op();
  } else if (name.starts_with("DistributedDataParallel")) {
    timeline::note_c10d_use("ddp");
  } else if (has_prefix_among(name, {"FSDP::", "FullyShardedDataParallel"})) {
    timeline::note_c10d_use("fsdp");
  } else if (!has_prefix_among(name, {"halay:", "Optimizer.", "torch.", "ProfilerStep#", "## "})) {
    return std::make_unique<OpenSpan>(name.substr(0, kLongestScopeName), timeline::Args());
  }
  return nullptr;
}

Listener::Context on_scope_start(const at::RecordFunction& call);

void on_scope_end(const at::RecordFunction& /*call*/, at::ObserverContext* scope) {
  if (scope != nullptr) static_cast<OpenScope*>(scope)->end();
}

constinit Listener scope_listener(at::RecordScope::USER_SCOPE, on_scope_start, on_scope_end);

Listener::Context on_scope_start(const at::RecordFunction& call) {
  return scope_listener.is_still_wanted() ? open_scope(call.name()) : nullptr;
}

}  // namespace

void watch_user_scopes() {
  scope_listener.listen(true);
}

}  // namespace halay::detail
