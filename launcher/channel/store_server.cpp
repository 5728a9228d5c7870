#include "launcher/channel/store_server.h"

#include "runtime/core/supervisor_link.h"

namespace halay::launcher {

void StoreServer::take(const Hub::Arrival& arrival) {
  const auto& [rank, message] = arrival;
  if (message.kind == Message::Kind::Value) {
    const std::optional<KeyAndValue> whole = collectors_[rank].take(message.bytes);
    if (whole) set(whole->key, whole->value);
  } else if (const StringList words = message.words(); words[0] == "watch") {
    Entry& entry = entries_[words[1]];
    entry.watchers.insert(rank);
    send(rank, entry);
  } else if (words[0] == "ended" && words[1] == "0") {
    exited_ += ' ' + std::to_string(rank);
    set(kExitedRanksKey, exited_);
  }
}

void StoreServer::set(const std::string& key, const std::string& value) {
  Entry& entry = entries_[key];
  entry.pieces = cut_into_pieces(key, value);
  for (const int watcher : entry.watchers) send(watcher, entry);
}

void StoreServer::forget(int rank, const std::string& key) {
  collectors_.erase(rank);
  entries_.erase(key);
  for (auto& [name, entry] : entries_) entry.watchers.erase(rank);
  std::erase_if(entries_, [](const auto& entry) {
    return entry.second.watchers.empty() && entry.second.pieces.empty();
  });
}

void StoreServer::send(int rank, const Entry& entry) {
  for (const std::string& piece : entry.pieces) hub_.send(rank, {Message::Kind::Value, piece});
}

}  // namespace halay::launcher
