#pragma once

#include <memory>

#include "runtime/ipc/doorbell.h"

namespace halay {

/// This rank's doorbell, for its own threads. They may still ring it after a shutdown has freed the
/// shared memory, so each use is counted, and a private doorbell takes over. Thread-safe.
class OwnDoorbell {
 public:
  /// The doorbell stays where it is while this lives.
  class Use {
   public:
    explicit Use(OwnDoorbell& own) : own_(own) {
      ++own_.users_;
      doorbell_ = own_.current_;
    }
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    ~Use() { --own_.users_; }

    Doorbell& operator*() const { return *doorbell_; }
    Doorbell* operator->() const { return doorbell_; }

   private:
    OwnDoorbell& own_;
    Doorbell* doorbell_;
  };

  Use use() { return Use(*this); }

  /// The one in use until share() and after unshare().
  Doorbell& private_doorbell() { return private_; }

  /// Before any use.
  void share(Doorbell& shared) { current_ = &shared; }

  /// Returns once no thread uses the shared doorbell. None may be waiting for an op.
  void unshare();

 private:
  Doorbell private_;
  // Sequentially consistent: a user sees the private doorbell, or unshare() sees the user.
  std::atomic<Doorbell*> current_ = &private_;
  std::atomic<int> users_ = 0;
};

}  // namespace halay
