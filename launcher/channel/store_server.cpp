#include "launcher/channel/store_server.h"

namespace halay::launcher {

void StoreServer::take(const Hub::Arrival& arrival) {
  const auto& [rank, message] = arrival;
  if (message.kind == Message::Kind::Value) {
    const std::optional<KeyAndValue> whole = collectors_[rank].take(message.bytes);
    if (!whole) return;
    Entry& entry = entries_[whole->key];
    entry.pieces = cut_into_pieces(whole->key, whole->value);
    for (const int watcher : entry.watchers) send(watcher, entry);
  } else if (const StringList words = message.words(); words[0] == "watch") {
    Entry& entry = entries_[words[1]];
    entry.watchers.insert(rank);
    send(rank, entry);
  }
}

void StoreServer::send(int rank, const Entry& entry) {
  for (const std::string& piece : entry.pieces) hub_.send(rank, {Message::Kind::Value, piece});
}

}  // namespace halay::launcher
