#pragma once

// For the layers above the runtime: an object that lives for as long as any rank may need it.

#include <memory>
#include <string>
#include <vector>

namespace halay {

class Runtime;

/// Keeps `held` until each of `ranks` has destroyed what this returns, or the runtime has shut
/// down. A thread of the runtime then frees it. Those ranks, which include this one, must all give
/// the same list, and a name that they use for nothing else. Neither the call nor the result's
/// destruction waits for any of them, and the result may outlive the runtime.
std::shared_ptr<void> hold_together(Runtime& runtime, std::string name, std::vector<int> ranks,
                                    std::shared_ptr<const void> held);

}  // namespace halay
