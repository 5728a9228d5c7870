// From mpirun's output to what the user reads.

#include <gtest/gtest.h>

#include <random>
#include <regex>

#include "launcher/output/console.h"

namespace halay::launcher {
namespace {

using namespace std::chrono_literals;

TEST(Frames, CarryAnyBytesAmongOtherTextHoweverTheyAreRead) {
  std::mt19937 random(1);
  std::map<int, std::string> sent, received;
  std::string wire;
  for (int turn = 0; turn < 2000; ++turn) {
    const int rank = std::array{Chunk::kMpirun, 0, 4095}.at(random() % 3);
    std::string bytes(random() % 300, '\0');
    for (char& byte : bytes)
      byte = static_cast<char>(random() % 2 == 0 ? random() : 0x1e + random() % 8);
    sent[rank] += bytes;
    const std::string frames = make_frames(rank, Stream::Out, bytes);
    EXPECT_EQ(frames.size() % 128, 0);
    wire += rank == Chunk::kMpirun ? bytes : frames;
  }
  wire += '\n';
  sent[Chunk::kMpirun] += '\n';
  FrameReader reader;
  for (std::size_t at = 0, size = 0; at < wire.size(); at += size) {
    size = 1 + random() % 500;
    for (const Chunk& chunk : reader.take(wire.substr(at, size)))
      received[chunk.rank] += chunk.bytes;
  }
  EXPECT_TRUE(received == sent);
}

struct Screen {
  explicit Screen(const OutputOptions& output = {}, bool one_file = true)
      : console(output, one_file, [this](Stream, std::string_view bytes) { text += bytes; }) {}

  /// What that adds to the screen.
  std::string put(int rank, const std::string& bytes, Duration later = 0s,
                  Stream stream = Stream::Out) {
    console.take({rank, stream, bytes}, now);
    console.tick(now += later);
    return std::exchange(text, {});
  }

  std::string text;
  Duration now{0};
  Console console;
};

TEST(Console, KeepsLinesWholeAndShowsAPromptInTime) {
  Screen screen;
  EXPECT_EQ(screen.put(1, "be"), "");
  EXPECT_EQ(screen.put(2, "a\r\n\nb\n"), "[2] a\n[2] \n[2] b\n");
  EXPECT_EQ(screen.put(1, "gun\n"), "[1] begun\n");
  EXPECT_EQ(screen.put(0, "Loading...", 300ms), "[0] Loading...");
  EXPECT_EQ(screen.put(0, "warning\n", 0s, Stream::Err), "\n[0] warning\n");
  EXPECT_EQ(screen.put(0, " done\n"), "[0]  done\n");
  screen.put(1, "cut");
  screen.console.finish();
  EXPECT_EQ(screen.text, "[1] cut\n");
}

TEST(Console, KeepsRankZerosProgressLineReadable) {
  Screen screen;
  EXPECT_EQ(screen.put(0, "\r10%"), "[0] 10%");
  EXPECT_EQ(screen.put(1, "\r11%\r12%"), "");
  EXPECT_EQ(screen.put(0, "\r20%"), "\r[0] 20%");
  EXPECT_EQ(screen.put(2, "hello\n"), "\n[2] hello\n");
  EXPECT_EQ(screen.put(0, "\r30%\r"), "[0] 30%");
  EXPECT_EQ(screen.put(1, "\r13%", 5s), "\n[1] 13%");
  EXPECT_EQ(screen.put(0, "\n"), "");
  EXPECT_EQ(screen.put(1, "\r100%\n"), "\r[1] 100%\n");

  Screen apart({}, /*one_file=*/false);
  apart.put(0, "\r10%", 0s, Stream::Err);
  EXPECT_EQ(apart.put(1, "result\n"), "[1] result\n");
}

TEST(Console, AddsTheTimeOrNothing) {
  EXPECT_TRUE(std::regex_match(Screen({.timestamps = true, .folder = ""}).put(3, "a\n"),
                               std::regex(R"(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d \[3\] a\n)")));
  EXPECT_EQ(Screen({.tags = false, .folder = ""}).put(1, "a\rb\r\nc", 1s), "a\rb\r\nc");
}

}  // namespace
}  // namespace halay::launcher
