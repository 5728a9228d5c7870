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

  virtual ~OptimizerState() = default;

  /// Whether each element's update depends on that element alone. Otherwise it depends on its
  /// tensor alone.
  virtual bool is_elementwise() const = 0;

  /// The entry of each parameter. Unless `with_fields`, those of a share are left out.
  virtual std::vector<Entry> read(std::span<const at::Tensor* const> parameters,
                                  bool with_fields) const = 0;

  /// An entry with a share gives the share's whole() to whoever saves or copies it.
  virtual void write(const at::Tensor& parameter, Entry entry) = 0;
};

}  // namespace halay::detail
