#include "runtime/point_to_point/matcher.h"

#include <halay/traits.h>

#include <cstring>

#include "runtime/core/key.h"
#include "support/text.h"

namespace halay {

// NOLINTBEGIN(misc-no-recursion): an offer to this rank itself leads to one answer, and that to
// none.

template <typename... Values>
void Matcher::tell(int to, const Values&... values) {
  std::string bytes = Writer().put(values...).take();
  if (to == rank_) {
    receive(to, bytes);
  } else {
    output_.messages.push_back({to, std::move(bytes)});
  }
}

bool Matcher::fits(const Operation& receive, const Offer& offer) {
  const int peer = receive.signature.root;
  return receive.tag == offer.tag && (receive.fetch != nullptr) == offer.is_answer &&
         (peer == offer.from || peer == kAnyRank);
}

void Matcher::submit(Operation& operation) {
  if (operation.signature.collective == Collective::Send) {
    const std::uint64_t send = ++last_send_;
    const TensorBuffers& memory = operation.first;
    sends_[send] = &operation;
    tell(operation.signature.root, Tag::Offer, send, operation.tag, operation.fetch != nullptr,
         operation.signature,
         std::string_view(reinterpret_cast<const char*>(memory.input),
                          memory.bytes <= kMostBytesInOffer ? memory.bytes : 0));
    return;
  }
  const auto offer =
      std::ranges::find_if(offers_, [&](const Offer& each) { return fits(operation, each); });
  if (offer == offers_.end()) {
    receives_.push_back(&operation);
    if (!left_.empty()) fail_hopeless_receives();
    return;
  }
  pair(operation, *offer);
  offers_.erase(offer);
}

void Matcher::receive(int from, std::string_view bytes) {
  Reader in(bytes);
  switch (const auto tag = in.get<Tag>()) {
    case Tag::Offer: {
      Offer offer{from};
      in.fill(offer.send, offer.tag, offer.is_answer, offer.signature, offer.bytes);
      return take_offer(std::move(offer));
    }
    case Tag::Accept:
    case Tag::Refuse: {
      const auto sent = sends_.extract(in.get<std::uint64_t>());
      if (sent.empty()) return;  // It has been withdrawn.
      Operation& operation = *sent.mapped();
      if (tag == Tag::Refuse) {
        const auto code = in.get<ErrorCode>();
        end(operation, Error(code, in.get<std::string>()));
      } else if (operation.first.bytes <= kMostBytesInOffer || from == rank_) {
        output_.ended.push_back(&operation);
      } else {
        output_.matches.push_back({&operation, from, sent.key()});
      }
      return;
    }
    case Tag::Watch:
      if (is_leaving_) return tell(from, Tag::Left);
      watchers_.insert(from);
      return;
    case Tag::Left: left_.insert(from); return fail_hopeless_receives();
    case Tag::Decline: {
      const auto declined = in.get<std::int64_t>();
      return take_decline(from, declined, in.get<std::string>());
    }
  }
}

void Matcher::decline(int to, std::int64_t tag, std::string_view reason) {
  tell(to, Tag::Decline, tag, reason);
}

void Matcher::take_decline(int from, std::int64_t tag, std::string_view reason) {
  std::erase_if(receives_, [&](Operation* operation) {
    if (!fits(*operation, {.from = from, .tag = tag, .is_answer = true})) return false;
    end(*operation,
        Error(ErrorCode::InvalidUsage, concat("fetch ", quote(operation->signature.origin.place),
                                              ": ", tree_.describe({from}), ' ', reason)));
    return true;
  });
}

void Matcher::take_offer(Offer offer) {
  const auto waiting =
      std::ranges::find_if(receives_, [&](const Operation* each) { return fits(*each, offer); });
  if (waiting != receives_.end()) {
    Operation& operation = **waiting;
    receives_.erase(waiting);
    pair(operation, offer);
  } else if (is_leaving_) {
    refuse_for_leaving(offer);
  } else {
    offers_.push_back(std::move(offer));
  }
}

void Matcher::pair(Operation& receive, const Offer& offer) {
  const Signature &own = receive.signature, &theirs = offer.signature;
  if (receive.fetch != nullptr) {
    // Not resized, since filling gigabytes would hold up the engine.
    receive.first.bytes = tensor_of(theirs, 0).bytes();
    receive.fetch->answer.reserve(receive.first.bytes);
  } else if (own.dtype != theirs.dtype || own.stands_for != theirs.stands_for ||
             own.shape != theirs.shape) {
    const auto describe = [](const Signature& s) {
      return concat(s.stands_for.empty() ? name_of(s.dtype) : s.stands_for, ' ',
                    format_shape(s.shape));
    };
    const Error error(ErrorCode::Mismatch,
                      concat(format_op("", theirs), ": rank ", tree_.in_job(offer.from), " sends ",
                             describe(theirs), ", but ", format_op("", own), " on rank ",
                             tree_.in_job(rank_), " expects ", describe(own)));
    end(receive, error);
    tell(offer.from, Tag::Refuse, offer.send, error.code(), std::string_view(error.reason()));
    return;
  }
  receive.votes.assign(1, offer.from);
  const std::size_t bytes = receive.first.bytes;
  if (offer.from != rank_ && bytes > kMostBytesInOffer) {
    output_.matches.push_back({&receive, offer.from, offer.send});
  } else if (receive.fetch != nullptr) {
    receive.fetch->answer = offer.bytes;
    output_.ended.push_back(&receive);
  } else {
    const void* source = offer.bytes.data();
    if (offer.from == rank_) source = sends_.at(offer.send)->first.input;
    if (bytes > 0) std::memmove(receive.first.output, source, bytes);
    output_.ended.push_back(&receive);
  }
  tell(offer.from, Tag::Accept, offer.send);
}

void Matcher::tick() {
  const auto watch = [this](int peer) {
    if (peer != rank_ && watched_.insert(peer).second) tell(peer, Tag::Watch);
  };
  for (const Operation* operation : receives_) {
    if (operation->fetch != nullptr) continue;
    if (operation->signature.root != kAnyRank) {
      watch(operation->signature.root);
    } else if (std::ssize(watched_) + 1 < tree_.size()) {
      std::ranges::for_each(others(), watch);
    }
  }
}

// The news follows all of this rank's offers, so a receive that none of them fits never ends.
void Matcher::leave() {
  is_leaving_ = true;
  for (const Offer& offer : std::exchange(offers_, {})) refuse_for_leaving(offer);
  for (const int watcher : std::exchange(watchers_, {})) tell(watcher, Tag::Left);
  tell(rank_, Tag::Left);
}

void Matcher::refuse_for_leaving(const Offer& offer) {
  const Error error = rank_left(offer.signature, {rank_});
  tell(offer.from, Tag::Refuse, offer.send, error.code(), std::string_view(error.reason()));
}

// NOLINTEND(misc-no-recursion)

void Matcher::fail_hopeless_receives() {
  const bool have_others_left = std::cmp_equal(left_.size() - left_.count(rank_) + 1, tree_.size());
  std::erase_if(receives_, [&](Operation* operation) {
    if (operation->fetch != nullptr) return false;  // A rank that has left still answers.
    const int peer = operation->signature.root == kAnyRank && tree_.size() == 1
                         ? rank_
                         : operation->signature.root;
    if (peer == kAnyRank ? !have_others_left : !left_.contains(peer)) return false;
    end(*operation,
        rank_left(operation->signature, peer == kAnyRank ? others() : std::vector{peer}));
    return true;
  });
}

void Matcher::withdraw_all() {
  sends_.clear();
  receives_.clear();
  offers_.clear();
  output_ = {};
}

void Matcher::end(Operation& operation, const Error& error) {
  operation.error = error;
  output_.ended.push_back(&operation);
}

Error Matcher::rank_left(const Signature& op, const std::vector<int>& gone) const {
  return {ErrorCode::RankLeft,
          concat(format_op("", op), " needs ", tree_.describe(gone), ", which ",
                 gone.size() == 1 ? "has" : "have", " left the job.")};
}

std::vector<int> Matcher::others() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < tree_.size(); ++rank) {
    if (rank != rank_) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace halay
