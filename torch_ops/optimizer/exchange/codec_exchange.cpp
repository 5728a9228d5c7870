// Each gradient goes through a user's own compression, as a dense tensor, after the vote.

#include <ATen/core/grad_mode.h>
#include <ATen/ops/zeros.h>

#include "torch_ops/ops/core/first_error.h"
#include "torch_ops/ops/core/launch.h"
#include "torch_ops/optimizer/exchange/exchange.h"
#include "torch_ops/optimizer/exchange/gradient_values.h"

namespace halay::detail {
namespace {

class CodecExchange final : public Exchange {
 public:
  CodecExchange(const OptimizerContext& context, Codec codec)
      : context_(context), codec_(std::move(codec)) {}

  std::string_view kind() const override { return "codec"; }

  void reduce(const VoteResult& voted, Vote& /*vote*/) override {
    if (voted.is_refused) return;
    struct Transfer {
      const Parameter* parameter;
      Handle handle;
      Decoder decode;
    };
    const at::NoGradGuard no_grad;
    std::vector<Transfer> transfers;
    FirstError error;
    error.attempt([&] {
      for (const Parameter& parameter : voted.parameters) {
        if (!parameter.status.is_due()) continue;
        parameter.watcher->begin_exchange(parameter.value());
        auto [encoded, decode] = codec_(dense_values(parameter));
        Call call(Collective::Allreduce, context_.reduction("grad." + parameter.name));
        transfers.push_back(
            {&parameter,
             launch_async(context_.runtime, std::move(call), encoded, /*in_place=*/false),
             std::move(decode)});
      }
    });
    // Gradients may share memory, so none is written while another is being read.
    for (const Transfer& transfer : transfers) error.attempt([&] { synchronize(transfer.handle); });
    error.rethrow();
    for (auto& [parameter, handle, decode] : transfers) {
      const at::Tensor result = decode(synchronize(std::exchange(handle, {})));
      write_result(*parameter, result, /*may_keep_values=*/false);
    }
  }

 private:
  static at::Tensor dense_values(const Parameter& parameter) {
    const at::Tensor& gradient = parameter.gradient();
    const at::ScalarType dtype = parameter.status.dtype();
    if (gradient.defined()) return gradient.to_dense().to(dtype);
    return at::zeros(parameter.value().sizes(),
                     at::device(parameter.value().device()).dtype(dtype));
  }

  const OptimizerContext& context_;
  Codec codec_;
};

}  // namespace

std::unique_ptr<Exchange> make_codec_exchange(const OptimizerContext& context, Codec codec) {
  return std::make_unique<CodecExchange>(context, std::move(codec));
}

}  // namespace halay::detail
