#pragma once

#include <halay/torch/elastic.h>

namespace halay::detail {

/// Keeps a random generator of the CPU or of a GPU. `name` is its name in the state. Throws
/// InvalidArgument for any other generator.
std::shared_ptr<elastic::Handler> make_generator_handler(at::Generator generator,
                                                         const std::string& name);

}  // namespace halay::detail
