#include "runtime/engine/operation_table.h"

#include "runtime/core/key.h"

namespace halay {
namespace {

std::unique_ptr<Operation> make_operation(const std::string& key) {
  auto operation = std::make_unique<Operation>();
  operation->key = key;
  if (name_in(key) != key) operation->name = name_in(key);
  return operation;
}

}  // namespace

Operation* OperationTable::claim(const std::string& key, bool reusable) {
  if (size() >= limit_) sweep(/*keep_recent=*/true);
  if (Operation* passing = reusable ? nullptr : claim_passing(key)) return passing;
  Record& record = find(key);
  if (record.operation->holds_name()) return nullptr;
  if (record.operation->holds != 0) {
    std::unique_ptr<Operation> fresh = make_operation(key);
    displaced_.push_back(std::move(record.operation));
    record.operation = std::move(fresh);
  }
  if (last_ != nullptr) last_->successor = &record;
  last_ = &record;
  if (record.successor != nullptr) prefetch(*record.successor->operation);
  return record.operation.get();
}

// Null if the name is known.
Operation* OperationTable::claim_passing(const std::string& key) {
  while (!passing_.empty() && passing_.front()->operation->holds == 0) {
    const Record& ended = *passing_.front();
    passing_.pop_front();
    if (ended.is_passing) records_.erase(records_.find(ended.operation->key));
  }
  const auto [place, is_new] = records_.try_emplace(key);
  if (!is_new) return nullptr;
  place->second = {.operation = make_operation(key), .is_passing = true};
  return passing_.emplace_back(&place->second)->operation.get();
}

OperationTable::Record& OperationTable::find(const std::string& key) {
  Record* record = last_ != nullptr ? last_->successor : nullptr;
  if (record == nullptr || record->operation->key != key) {
    const auto found = records_.find(key);
    if (found == records_.end()) return records_.emplace(key, make_operation(key)).first->second;
    record = &found->second;
  }
  record->repeated = true;
  record->is_passing = false;
  return *record;
}

void OperationTable::sweep(bool keep_recent) {
  std::erase_if(displaced_, [](const auto& operation) { return operation->holds == 0; });
  for (auto each = records_.begin(); each != records_.end();) {
    Record& record = each->second;
    record.successor = nullptr;
    const bool recent = std::exchange(record.repeated, false) && keep_recent;
    each = recent || record.operation->holds != 0 ? std::next(each) : records_.erase(each);
  }
  passing_.clear();
  last_ = nullptr;
  limit_ = std::max(kLeastLimit, 2 * size());
}

}  // namespace halay
