#pragma once

#include <functional>
#include <list>
#include <map>
#include <set>

#include "runtime/collectives/operation.h"

namespace halay {

/// Pairs sends with receives. Like the Negotiator it has no transport, thread or clock, but only
/// the two ranks of a pair take part.
///
/// A sender makes an offer. Its peer accepts that once it has a receive for it, or refuses it with
/// an error that both get. A short tensor travels in the offer, and any other after the acceptance.
/// The two ends of a fetch pair only with each other, and its receive takes any length.
class Matcher {
 public:
  /// A send and a receive that agree, as one of their ranks sees them.
  struct Match {
    Operation* operation;
    int peer;
    std::uint64_t send;  ///< A number that none of the sender's other sends has. Not 0.
  };

  struct Output {
    std::vector<Message> messages;
    /// Their bytes have yet to move. Both ranks of a pair get their matches in the same order.
    std::vector<Match> matches;
    Operations ended;  ///< With their result, or with an error.
  };

  /// `tree` must outlive it.
  Matcher(const Tree& tree, int rank) : tree_(tree), rank_(rank) {}

  void submit(Operation& operation);
  void receive(int from, std::string_view bytes);

  /// Fails the fetch of rank `to` that has this tag. `reason` follows this rank's name.
  void decline(int to, std::int64_t tag, std::string_view reason);

  /// Call several times a second. It asks the peers of waiting receives to say when they leave.
  void tick();

  /// This rank will submit nothing more.
  void leave();

  /// Forgets this rank's ops, so that their owner may free them.
  void withdraw_all();

  bool is_idle() const { return sends_.empty() && receives_.empty(); }
  bool has_sends() const { return !sends_.empty(); }
  bool has_output() const {
    return !output_.messages.empty() || !output_.matches.empty() || !output_.ended.empty();
  }
  Output flush() { return std::exchange(output_, {}); }

 private:
  static constexpr std::size_t kMostBytesInOffer = 2048;

  enum class Tag : std::uint8_t { Offer, Accept, Refuse, Watch, Left, Decline };

  struct Offer {
    int from;
    std::uint64_t send = 0;
    std::int64_t tag = 0;
    bool is_answer = false;
    Signature signature{};
    std::string bytes{};
  };

  static bool fits(const Operation& receive, const Offer& offer);
  void take_offer(Offer offer);
  void take_decline(int from, std::int64_t tag, std::string_view reason);
  void pair(Operation& receive, const Offer& offer);
  void refuse_for_leaving(const Offer& offer);
  void fail_hopeless_receives();
  void end(Operation& operation, const Error& error);
  Error rank_left(const Signature& op, const std::vector<int>& gone) const;
  std::vector<int> others() const;

  template <typename... Values>
  void tell(int to, const Values&... values);

  const Tree& tree_;
  int rank_;
  std::uint64_t last_send_ = 0;
  std::map<std::uint64_t, Operation*> sends_;  // That wait for an answer.
  std::list<Operation*> receives_;             // Oldest first, like the next.
  std::list<Offer> offers_;
  std::set<int> watched_, watchers_, left_;
  bool is_leaving_ = false;
  Output output_;
};

}  // namespace halay
