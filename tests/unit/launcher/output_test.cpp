// From the ranks' output to what the user reads.

#include <gtest/gtest.h>

#include <regex>

#include "launcher/output/console.h"

namespace halay::launcher {
namespace {

using namespace std::chrono_literals;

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

TEST(Console, ShowsAWorkerAsItsCurrentRank) {
  Screen screen;
  screen.console.show_as(7, 2);
  EXPECT_EQ(screen.put(7, "a\nb"), "[2] a\n");
  screen.console.show_as(7, 1);
  EXPECT_EQ(screen.put(7, "c\nlast"), "[1] bc\n");
  screen.console.forget(7);
  EXPECT_EQ(screen.put(3, "d\n"), "[1] last\n[3] d\n");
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
