#include "torch_ops/elastic/call_order.h"

#include <halay/rounds.h>
#include <halay/torch/objects.h>

#include <utility>

#include "support/text.h"

namespace halay::detail {
namespace {

[[noreturn]] void refuse(const std::string& reason) {
  throw Error(ErrorCode::InvalidUsage, "elastic::run: this worker has joined late, and " + reason);
}

}  // namespace

CallOrder& CallOrder::get() {
  static CallOrder instance;
  return instance;
}

void CallOrder::begin(std::optional<std::int64_t> position, std::string function) {
  if (elastic::current_round() == 0) is_newcomer_ = true;
  const std::optional<std::int64_t> last = own_.position;
  stands_still_ = has_skipped_ && position && position == last;
  if (position && last && *position <= *last && !stands_still_) {
    throw Error(ErrorCode::InvalidArgument,
                concat("elastic::run: the position must rise from call to call, but ", *position,
                       " follows ", *last));
  }
  if (has_begun_ && own_.is_first && !position && runtime().place().rank == 0) {
    runtime().warn(
        "elastic::run is called again without a position, so no worker can join. Call "
        "run(state, position, train), with the epoch or the phase as the position.");
  }
  call_ =
      position ? std::pair(*position, std::int64_t{0}) : std::pair(call_.first, call_.second + 1);
  own_ = {position, std::move(function), !std::exchange(has_begun_, true)};
}

void CallOrder::learn_place_of_job() {
  if (std::exchange(has_skipped_, false)) return;
  const c10::IValue own = c10::ivalue::Tuple::create(own_.position, own_.function, own_.is_first);
  const c10::IValue of_root = broadcast_object(own, 0, {.name = "halay.elastic.call"});
  const auto& parts = of_root.toTupleRef().elements();
  of_job_ = {parts[0].toOptional<std::int64_t>(), parts[1].toStringRef(), parts[2].toBool()};
}

bool CallOrder::skip_if_behind() {
  if (!is_newcomer_) return false;
  if (own_.position && of_job_.position) {
    if (*own_.position > *of_job_.position) {
      refuse(concat("is at position ", *own_.position, ", but the others are still at ",
                    *of_job_.position));
    }
    if (*own_.position < *of_job_.position && !stands_still_) {
      has_skipped_ = true;
      return true;
    }
  } else if (!of_job_.is_first || own_.position != of_job_.position) {
    refuse(
        "the others are in another call by now. Give each call a position: "
        "run(state, position, train).");
  }
  if (own_.function != of_job_.function) refuse("the others run another function");
  own_ = of_job_;
  if (own_.position) call_.first = *own_.position;
  return false;
}

}  // namespace halay::detail
