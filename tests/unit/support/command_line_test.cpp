#include "support/command_line.h"

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "tests/support/errors.h"

namespace halay::cli {
namespace {

class CommandLine : public testing::Test {
 protected:
  // The error's message, or nothing.
  std::string refusal(const Words& words) {
    try {
      parse(program, words);
    } catch (const UsageError& error) {
      return error.what();
    }
    return "";
  }

  testing::AssertionResult is_refused(const Words& words, const std::string& reason) {
    const std::string message = refusal(words);
    if (message == reason + "; see tool --help") return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the message is " << quote(message);
  }

  int count = 7;
  double seconds = 0.5, rate = 1;
  bool fast = false, slow = false;
  std::string file;
  std::vector<std::size_t> bytes{4};
  Words colors{"red"}, operands;
  Program program{.name = "tool",
                  .description = "Does things.",
                  .groups = {{"Numbers",
                              {{"-cn,-c,--count", number(count, 1, 100), "How many"},
                               {"--seconds", number(seconds, 0.0, 60.0), "How long"},
                               {"--rate", positive(rate), "How often"},
                               {"--sizes", sizes(bytes, std::size_t{16} << 30), "How large"}}},
                             {"Others",
                              {{"--fast,--faster", flag(fast), "Hurry", {"--slow"}},
                               {"--slow", flag(slow), ""},
                               {"--file", text(file, "FILE"), "Where to", {}, {"--fast", "--slow"}},
                               {"--colors", choice(colors, {"red", "green", "blue"}), "Which"}}}},
                  .version = "1.2"};
};

TEST_F(CommandLine, ReadsOnlyWholeDecimalNumbers) {
  parse(program, {"--count", "010", "--seconds=.25", "--rate", "1e-3"});
  EXPECT_EQ(count, 10);
  EXPECT_EQ(seconds, 0.25);
  EXPECT_EQ(rate, 0.001);
  for (const std::string bad : {"", "x", "1.5", "1e1", "0x10", "5 ", " 5", "nan"})
    EXPECT_TRUE(is_refused({"-c", bad}, "--count: " + quote(bad) + " is not a whole number"));
  for (const std::string bad : {"0", "-1", "101", "4294967297", "99999999999999999999"})
    EXPECT_TRUE(is_refused({"-c", bad}, "--count: " + quote(bad) + " is not in range 1 to 100"));
  for (const std::string bad : {"nan", "inf", "-1", "1e999"}) {
    EXPECT_TRUE(
        is_refused({"--seconds", bad}, "--seconds: " + quote(bad) + " is not in range 0 to 60"));
    EXPECT_TRUE(
        is_refused({"--rate", bad}, "--rate: must be above 0 and at most 1e9, not " + quote(bad)));
  }
}

TEST_F(CommandLine, ReadsSizesInDecimalAndBinaryUnits) {
  parse(program, {"--sizes", "010,3B,300kB,2k,64KiB,1ki,256MB,1 MiB,2gb,16GiB"});
  EXPECT_EQ(bytes, (std::vector<std::size_t>{10, 3, 300'000, 2000, 65'536, 1024, 256'000'000,
                                             1 << 20, 2'000'000'000, std::size_t{16} << 30}));
  // The last is 1 GiB more than 64 bits hold.
  for (const std::string bad : {"0", "17GiB", "1TB", "99999999999999999999", "17179869185GiB"}) {
    EXPECT_TRUE(is_refused({"--sizes", bad},
                           "--sizes: " + quote(bad) + " is not in range 1 to 17179869184 bytes"));
  }
  for (const std::string bad : {"huge", "KiB", "-1", "1.5MB", "1iB", "1BB"}) {
    EXPECT_TRUE(is_refused({"--sizes", bad},
                           "--sizes: " + quote(bad) + " is not a size such as 4, 64KiB or 256MB"));
  }
}

TEST_F(CommandLine, ReplacesTheDefaultOfAListWithAllThatIsGiven) {
  parse(program, {"--colors", "blue,green,", "blue", "--fast", "--colors=green"});
  EXPECT_EQ(colors, (Words{"blue", "green", "blue", "green"}));
  EXPECT_EQ(bytes, std::vector<std::size_t>{4});
  EXPECT_TRUE(is_refused({"--colors", ","}, "--colors: \",\" is an empty list"));
  EXPECT_TRUE(
      is_refused({"--colors", "red,re"}, "--colors: \"re\" is not one of red, green, blue"));
  EXPECT_TRUE(is_refused({"--colors", "red", "--fast", "blue"}, "\"blue\" belongs to no option"));
}

TEST_F(CommandLine, TakesOperandsAnywhereOrEndsAtTheFirst) {
  program.operands = {"WORD...", &operands};
  parse(program, {"a", "--colors", "blue", "", "-c2", "-", "--", "-cn", "--"});
  EXPECT_EQ(operands, (Words{"a", "", "-", "-cn", "--"}));
  EXPECT_EQ(count, 2);
  operands.clear();
  program.operands.end_options = true;
  parse(program, {"-cn", "3", "a", "-cn", "4", "--", "--help"});
  EXPECT_EQ(operands, (Words{"a", "-cn", "4", "--", "--help"}));
  EXPECT_EQ(count, 3);
}

TEST_F(CommandLine, TakesNoOptionForAValueUnlessTold) {
  for (const std::string word : {"--fast", "--col", "-cn", "--count=3", "-h", "--"}) {
    EXPECT_TRUE(is_refused({"--slow", "--file", word},
                           concat("--file needs a value, but ", word,
                                  " is an option. If that is the value, write --file=", word)));
    EXPECT_EQ(refusal({"--slow", "--file=" + word}), "");
    EXPECT_EQ(file, word);
  }
  for (const char* word : {"-", "-1", "--other", "--fast and more"})
    EXPECT_EQ(refusal({"--slow", "--file", word}), "");
  program.groups[1].options[2].takes_options = true;
  EXPECT_EQ(refusal({"--slow", "--file", "--fast"}), "");
  EXPECT_EQ(file, "--fast");
}

TEST_F(CommandLine, NamesEachMistakeAndPrintsNothing) {
  testing::internal::CaptureStderr();
  EXPECT_TRUE(is_refused({"--typo=1"}, "unknown option --typo"));
  EXPECT_TRUE(is_refused({"-xyz"}, "unknown option -xyz"));
  EXPECT_TRUE(is_refused({"--s"}, "--s could be --seconds or --sizes or --slow"));
  EXPECT_TRUE(is_refused({"-cn"}, "-cn needs a value"));
  EXPECT_TRUE(is_refused({"--fas=1"}, "--fast takes no value"));
  EXPECT_TRUE(is_refused({"--slow", "--faster"}, "--fast excludes --slow"));
  EXPECT_TRUE(is_refused({"--file", "f"}, "--file needs --fast or --slow"));
  EXPECT_EQ(refusal({"--file", "f", "--slow"}), "");
  program.groups[0].options[0].required = true;
  EXPECT_TRUE(is_refused({}, "--count is required"));
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
}

TEST_F(CommandLine, ReturnsTheHelpAndTheVersion) {
  program.groups[0].options[0].required = true;
  EXPECT_EQ(parse(program, {"-v"}).answer, "tool 1.2\n");
  const std::string help = parse(program, {"--rate", "0", "-h"}).answer;
  EXPECT_TRUE(test::mentions(help, {"Usage: tool ", "Does things.", " Numbers:\n", " Others:\n",
                                    "-c, --count=N", "Or -cn. How many. Default: 7. Required",
                                    "--colors=NAME,...", "red, green, blue", "--version"}));
  EXPECT_EQ(help.find("--slow"), std::string::npos);
  EXPECT_EQ(parse(program, {"-c1"}).answer, "");
}

}  // namespace
}  // namespace halay::cli
