#include "runtime/ipc/own_doorbell.h"

#include <thread>

namespace halay {

void OwnDoorbell::unshare() {
  Doorbell* shared = current_.exchange(&private_);
  while (users_ > 0) {
    shared->wake(Doorbell::kCallers);
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

}  // namespace halay
