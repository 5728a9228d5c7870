#pragma once

#include <ATen/core/Tensor.h>

namespace halay::detail {

class StateShare;

/// The tensors that an optimizer keeps for one parameter, such as "step" and "exp_avg".
using StateFields = std::vector<std::pair<std::string, at::Tensor>>;

/// The state of an optimizer whose update can be sharded, in C++ or in Python.
class OptimizerState {
 public:
  struct Entry {
    StateFields fields;
    std::shared_ptr<StateShare> share;  ///< Null if the fields are the whole state, or none.
  };

  /// This rank's share of a parameter, with that share of the gradient.
  struct StandIn {
    at::Tensor parameter;
    at::Tensor share;
  };

  virtual ~OptimizerState() = default;

  /// Whether each element's update depends on that element alone. Otherwise it depends on its
  /// tensor alone.
  virtual bool is_elementwise() const = 0;

  /// The learning rate and the other options of each group, as text.
  virtual std::string options() const = 0;

  /// The entry of each parameter.
  virtual std::vector<Entry> read(std::span<const at::Tensor* const> parameters) const = 0;

  /// An entry with a share gives the share's whole() to whoever saves or copies it.
  virtual void write(const at::Tensor& parameter, Entry entry) = 0;

  /// Runs `step` so that the optimizer sees only the stand-ins, each with its parameter's group and
  /// state. So it needs to know nothing of shares, and the model keeps its shapes.
  virtual at::Tensor step_on(std::span<const StandIn> stand_ins,
                             const std::function<at::Tensor()>& step) = 0;
};

}  // namespace halay::detail
