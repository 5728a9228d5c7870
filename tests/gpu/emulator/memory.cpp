#include "tests/gpu/emulator/memory.h"

#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>

#include "tests/gpu/emulator/machine.h"

namespace halay::emulator {
namespace {

constexpr std::size_t kAddresses = std::size_t{32} << 30;
constexpr std::size_t kAlignment = 256;

struct Block {
  std::size_t size;
  std::shared_ptr<std::byte> bytes;
};

using Blocks = std::map<const std::byte*, Block>;

struct Memory {
  std::byte* first = static_cast<std::byte*>(
      mmap(nullptr, kAddresses, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  std::mutex mutex;
  std::size_t used = 0;
  Blocks on_device, pinned;
};

Memory& memory() {
  static auto* const instance = new Memory;
  return *instance;
}

Block make_block(std::size_t size) {
  constexpr std::align_val_t kAligned{kAlignment};
  void* bytes = std::memset(operator new(size, kAligned), 0xcd, size);
  return {size,
          {static_cast<std::byte*>(bytes), [](std::byte* p) { operator delete(p, kAligned); }}};
}

std::shared_ptr<std::byte> find(const Blocks& blocks, const void* address, std::size_t bytes) {
  const auto* begin = static_cast<const std::byte*>(address);
  const std::scoped_lock lock(memory().mutex);
  const auto after = blocks.upper_bound(begin);
  if (after == blocks.begin()) return nullptr;
  const auto& [start, block] = *std::prev(after);
  const auto offset = static_cast<std::size_t>(begin - start);
  if (offset + bytes > block.size) return nullptr;
  return {block.bytes, block.bytes.get() + offset};
}

void erase(Blocks& blocks, void* address) {
  const std::scoped_lock lock(memory().mutex);
  const auto block = blocks.find(static_cast<std::byte*>(address));
  require(block != blocks.end(), "memory is freed that is not allocated");
  require(block->second.bytes.use_count() == 1, "memory is freed while the device uses it");
  blocks.erase(block);
}

}  // namespace

void* allocate_on_device(std::size_t bytes) {
  Block block = make_block(bytes);
  const std::scoped_lock lock(memory().mutex);
  std::byte* address = memory().first + memory().used;
  memory().used += (bytes / kAlignment + 2) * kAlignment;
  require(memory().first != MAP_FAILED && memory().used <= kAddresses, "out of addresses");
  memory().on_device.emplace(address, std::move(block));
  return address;
}

void free_on_device(void* address) {
  erase(memory().on_device, address);
}

bool is_on_device(const void* address) {
  return address >= memory().first && address < memory().first + kAddresses;
}

std::shared_ptr<std::byte> reach(const void* address, std::size_t bytes, const char* user) {
  require(is_on_device(address), user, " got a host address for device memory");
  std::shared_ptr<std::byte> found = find(memory().on_device, address, bytes);
  require(found != nullptr, user, " uses memory that is freed, or goes past an allocation's end");
  return found;
}

void* allocate_pinned(std::size_t bytes) {
  Block block = make_block(bytes);
  std::byte* address = block.bytes.get();
  const std::scoped_lock lock(memory().mutex);
  memory().pinned.emplace(address, std::move(block));
  return address;
}

void free_pinned(void* address) {
  erase(memory().pinned, address);
}

bool is_pinned(const void* address, std::size_t bytes) {
  return find(memory().pinned, address, bytes) != nullptr;
}

}  // namespace halay::emulator
