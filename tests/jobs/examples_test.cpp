#include <csignal>

#include "tests/jobs/trace.h"

namespace halay::test {
namespace {

using namespace std::chrono_literals;

constexpr const char* kDemo = HALAY_BIN "/halay-demo";
constexpr const char* kResNet = HALAY_BIN "/halay-resnet50";
constexpr const char* kMnist = HALAY_BIN "/halay-mnist";

TEST(Examples, AllreduceSumsTheRanks) {
  Job job(on_ranks(3, {HALAY_BIN "/halay-allreduce"}));
  EXPECT_EQ(job.output(), "sum over 3 ranks: 6\n");
}

TEST(Examples, ResumeEndsExactlyWhereAnUnbrokenRunDoes) {
  const Scratch folder;
  const auto run = [&](int ranks, const std::string& file, const std::string& steps) {
    const std::string program = HALAY_BIN "/halay-resume";
    return on_ranks(ranks,
                    {program, "--checkpoint", folder / file, "--steps", steps, "--every", "7"});
  };
  {
    Job killed(run(3, "broken", "1000000"), {"CUDA_VISIBLE_DEVICES="});
    killed.await("saved step 21");
    kill(killed.pid(), SIGKILL);
    killed.status();
  }
  Job look(run(3, "broken", "1"), {"CUDA_VISIBLE_DEVICES="});
  ASSERT_TRUE(succeeds(look, {"starting after step"}));
  const auto saved = static_cast<int>(look.numbers_after("starting after step").at(0));
  EXPECT_GE(saved, 21);
  const auto ending = [&](const std::string& file) {
    Job job(run(3, file, std::to_string(saved + 30)), {"CUDA_VISIBLE_DEVICES="});
    EXPECT_TRUE(succeeds(job, {"sum of the weights"}));
    return job.output().substr(job.output().find("final loss"));
  };
  EXPECT_EQ(ending("broken"), ending("unbroken"));

  folder.write("damaged", read_file(folder / "broken").substr(0, 500));
  for (const auto& [file, reason] :
       {std::pair("damaged", "cannot resume from"), {"broken", "a run on 3 ranks"}}) {
    Job job({HALAY_BIN "/halay-resume", "--checkpoint", folder / file});
    EXPECT_NE(job.status(), 0);
    EXPECT_TRUE(mentions(job.output(), {reason}));
  }
}

TEST(Examples, DemoLearnsThroughSharedMemory) {
  Job job(on_ranks(2, {"--timeline", "timeline.json", kDemo, "--steps", "60"}),
          {"CUDA_VISIBLE_DEVICES="});
  ASSERT_TRUE(succeeds(job, {"Ranks: 2, device: cpu, back end: shm", "step 60/60"}));
  EXPECT_GT(job.numbers_after("The loss went from").at(0), 5);  // Guessing gives ln 256 = 5.5.
  EXPECT_LT(job.numbers_after("  loss").back(), 3.3);
  Trace trace(job.folder() / "timeline.json");
  for (int rank = 0; rank < 2; ++rank) {
    int batches = 0;
    for (const Trace::Span& batch : trace.spans[rank]["FUSED_BATCH"]) {
      if (std::ranges::count(batch.args["tensors"], nlohmann::json("grad.head.weight")) == 0)
        continue;
      ++batches;
      EXPECT_EQ(batch.phases, Words{"SHM_ALLREDUCE"});
    }
    EXPECT_EQ(batches, 60);
    EXPECT_EQ(trace.stages[rank]["STEP"], 60);
  }
}

TEST(Examples, ResNet50PrintsItsSpeedAloneAndTogether) {
  const Words tiny{kResNet, "--pixels", "32", "--batch", "2", "--steps", "1"};
  Job job(on_ranks(3, tiny), {"CUDA_VISIBLE_DEVICES="}, 200s);
  ASSERT_TRUE(succeeds(job, {"25557032 weights in 161 tensors"}));
  const double alone = job.numbers_after("alone:").at(0), all = job.numbers_after("3 ranks:").at(0);
  const double efficiency = job.numbers_after("efficiency:").at(0) / 100;
  EXPECT_NEAR(efficiency * 3 * alone, all, 0.03 + 0.002 * alone);  // They are printed rounded.
}

TEST(Examples, AnInterruptedRunLeavesNoSegmentInSharedMemory) {
  Job job(on_ranks(2, {"sh", "-c", "echo pid $$; exec \"$@\"", "sh", kDemo}));
  job.await("step 25/");
  kill(job.pid(), SIGINT);
  ASSERT_EQ(job.count("pid "), 2);
  for (const double pid : job.numbers_after("pid ")) {
    const std::string number = std::to_string(static_cast<int>(pid));
    for (const auto& file : std::filesystem::directory_iterator("/dev/shm")) {
      EXPECT_FALSE(mentions(file.path().string(), {'-' + number + '-'})) << file;
    }
  }
}

TEST(Examples, ExplainBadInput) {
  const Scratch scratch;
  Job text(on_ranks(2, {kDemo, scratch.write("short.txt", "hi")}));
  EXPECT_EQ(text.status(), 1);
  EXPECT_TRUE(mentions(text.output(), {"the text has 3 bytes"}));
  Job images(on_ranks(2, {kMnist, "--data", scratch.path()}));
  EXPECT_EQ(images.status(), 1);
  EXPECT_TRUE(mentions(images.output(), {"train-images-idx3-ubyte: is missing"}));
  Job option(on_ranks(2, {kDemo, "--steps", "0"}));
  EXPECT_EQ(option.status(), 2);
  EXPECT_EQ(option.count("--steps: must be above 0"), 1);
}

// Images of 4 x 4 pixels, whose class is the row that is lit.
void write_rows(const Scratch& folder, const std::string& part, char count) {
  std::string images{0, 0, 8, 3, 0, 0, 0, count, 0, 0, 0, 4, 0, 0, 0, 4},
      labels{0, 0, 8, 1, 0, 0, 0, count};
  for (int i = 0; i < count; ++i) {
    for (int row = 0; row < 4; ++row)
      images.append(4, static_cast<char>(row == i % 4 ? 200 + i % 50 : i % 9));
    labels += static_cast<char>(i % 4);
  }
  folder.write(part + "-images-idx3-ubyte", images);
  folder.write(part + "-labels-idx1-ubyte", labels);
}

TEST(Examples, MnistSplitsDataThatDoesNotDivide) {
  const Scratch data;
  write_rows(data, "train", 101);  // The last batch has one image, for three ranks.
  write_rows(data, "t10k", 2);
  const Words command{kMnist, "--data", data.path(), "--batch", "10", "--epochs", "4"};
  Job alone(command), together(on_ranks(3, command));
  ASSERT_TRUE(succeeds(together, {"epoch 4: test accuracy 1.0000"}));
  const std::vector<double> expected = alone.numbers_after("  loss"),
                            losses = together.numbers_after("  loss");
  ASSERT_EQ(losses.size(), expected.size());
  for (std::size_t i = 0; i < losses.size(); ++i) EXPECT_NEAR(losses[i], expected[i], 0.01);

  Job compressed(on_ranks(3, {kMnist, "--data", data.path(), "--batch", "10", "--power-sgd", "1"}));
  ASSERT_TRUE(succeeds(compressed, {"epoch 4: test accuracy 1.0000"}));
  EXPECT_NE(compressed.numbers_after("  loss"), losses);
}

TEST(Examples, MnistReachesNinetyPercentOnFashionMnist) {
  const std::string data = "/usr/share/datasets/fashion-mnist";
  if (!std::filesystem::exists(data)) GTEST_SKIP() << "needs Debian's dataset-fashion-mnist";
  Job job(on_ranks(2, {kMnist, "--data", data, "--epochs", "3"}), {}, 560s);
  ASSERT_TRUE(succeeds(job, {"test accuracy"}));
  EXPECT_GE(job.numbers_after("test accuracy").back(), 0.90);
}

}  // namespace
}  // namespace halay::test
