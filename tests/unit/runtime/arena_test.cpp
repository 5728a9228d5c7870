#include "runtime/ipc/arena.h"

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <span>

#include "tests/support/errors.h"

namespace halay {
namespace {

constexpr std::size_t kBufferBytes = std::size_t{1} << 20;

std::size_t bytes_in(const Arena::File& file) {
  struct stat status{};
  EXPECT_EQ(fstat(file->get(), &status), 0);
  return status.st_blocks * 512;
}

std::span<char> filled_buffer(char value) {
  const std::span buffer(static_cast<char*>(Arena::get().allocate(kBufferBytes)), kBufferBytes);
  std::ranges::fill(buffer, value);
  return buffer;
}

bool is_all(std::span<const char> buffer, char value) {
  return std::ranges::count(buffer, value) == std::ssize(buffer);
}

TEST(Arena, ReservesPagesAtOnceAndGivesThemBack) {
  Arena& arena = Arena::get();
  const Arena::File file = arena.file();
  auto* data = static_cast<char*>(arena.allocate(kBufferBytes));
  EXPECT_GE(bytes_in(file), kBufferBytes);
  const std::uint64_t offset = arena.locate(data, kBufferBytes).value();
  EXPECT_EQ(arena.locate(data + 5, 7), offset + 5);
  EXPECT_FALSE(arena.locate(data + 1, kBufferBytes));
  EXPECT_FALSE(arena.locate(&offset, 1));
  arena.free(data);
  EXPECT_EQ(bytes_in(file), 0);
  EXPECT_FALSE(arena.locate(data, 1));

  void* next = arena.allocate(1);
  EXPECT_GE(arena.locate(next, 1).value(), offset + kBufferBytes);
  arena.free(next);
}

TEST(Arena, RefusesWhatDoesNotFitAndKeepsNothingOfIt) {
  const Arena::File file = Arena::get().file();
  const auto refuses = [&](std::size_t bytes, std::string_view advice) {
    return test::fails(ErrorCode::InvalidArgument, {"/dev/shm", advice},
                       [&] { Arena::get().allocate(bytes); });
  };
  EXPECT_TRUE(refuses(std::size_t{1} << 47, "--shm-size"));
  EXPECT_TRUE(refuses(SIZE_MAX, "--shm-size"));
  for (const auto& [resource, advice] :
       {std::pair(RLIMIT_AS, "ulimit -v"), std::pair(RLIMIT_FSIZE, "ulimit -f")}) {
    rlimit before{};
    ASSERT_EQ(getrlimit(resource, &before), 0);
    const rlimit low{kBufferBytes / 2, before.rlim_max};
    ASSERT_EQ(setrlimit(resource, &low), 0);
    const testing::AssertionResult result = refuses(kBufferBytes, advice);
    ASSERT_EQ(setrlimit(resource, &before), 0);
    EXPECT_TRUE(result);
  }
  EXPECT_EQ(bytes_in(file), 0);
}

TEST(Arena, KeepsParentAndChildOfAForkApart) {
  Arena& arena = Arena::get();
  const Arena::File file = arena.file();
  const std::span<char> kept = filled_buffer(1), freed = filled_buffer(2);
  std::array<int, 2> go{};
  ASSERT_EQ(pipe(go.data()), 0);
  const pid_t child = fork();
  if (child == 0) {
    close(go[1]);
    char nothing = 0;
    bool is_right = read(go[0], &nothing, 1) == 0 && is_all(freed, 2) && is_all(kept, 1);
    is_right = is_right && !arena.locate(kept.data(), 1);
    std::ranges::fill(kept, 3);
    arena.free(kept.data());
    is_right = is_right && arena.locate(filled_buffer(4).data(), 1);
    _exit(is_right ? 0 : 1);
  }
  arena.free(freed.data());
  close(go[0]);
  close(go[1]);
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(is_all(kept, 1));
  arena.free(kept.data());
  EXPECT_EQ(bytes_in(file), 0);
}

}  // namespace
}  // namespace halay
