// A worker that trains a teacher, then a student that reads it, then the teacher again. The second
// call replaces each of the first workers in turn. The argument says what becomes of the teacher:
//
//   kept      its State lives on, with an accumulation that the last call goes on with
//   dropped   its State ends with the first call
//   outliving its State lives on, but its optimizer does not
//   resumed   the first newcomer leaves that call out, and is rank 0 in the last one

#include <halay/rounds.h>
#include <halay/torch.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <iostream>

namespace {

using halay::elastic::run;
using halay::elastic::State;

// True for only one process of the job, once.
bool is_first_to(const std::string& event) {
  return std::filesystem::create_directory(event);
}

void work(const std::string& mode) {
  const bool is_original = halay::elastic::current_round() == 1;
  torch::manual_seed(getpid());
  torch::nn::Linear teacher(2, 1), student(2, 1);
  teacher->to(halay::device());
  student->to(halay::device());
  auto optimizer = std::make_unique<halay::Distributed<torch::optim::SGD>>(
      teacher, torch::optim::SGDOptions(1.0).momentum(0.5));
  torch::Tensor marks;
  int lessons = 0;
  // The mean of three ranks is 1.
  const auto backward = [&] { (teacher->bias.sum() * (halay::rank() + 1) / 2).backward(); };
  const bool accumulates = mode == "kept";
  const auto teach = [&] {
    backward();
    optimizer->step();
    optimizer->zero_grad();
    ++lessons;
    marks = torch::full({3}, lessons, halay::device());
  };
  auto first = std::make_unique<State>();
  first->add("teacher", teacher).add("optimizer", *optimizer);
  first->add("lessons", lessons).add("marks", marks);
  const bool resumes = mode == "resumed" && !is_original && is_first_to("resume");
  if (!resumes) {
    run(*first, 0, [&] {
      torch::nn::init::zeros_(teacher->bias);
      teach();
      if (accumulates) backward();
    });
  }
  if (mode == "dropped") first.reset();
  if (mode == "outliving") optimizer.reset();

  State second;
  second.add("student", student);
  run(second, 1, [&] {
    const auto bias = teacher->bias.item<double>();
    TORCH_CHECK(resumes || std::abs(bias + 1) < 1e-6, "the teacher's bias is ", bias);
    TORCH_CHECK(resumes || lessons == 1, "the teacher has had ", lessons, " lessons");
    TORCH_CHECK(resumes || marks.sum().item<int>() == 3, "the marks are ", marks);
    second.commit();
    halay::barrier();
    if (is_original && halay::rank() == 0) kill(getpid(), SIGKILL);
    halay::barrier();
  });

  if (first && optimizer) {
    run(*first, 2, teach);
    const auto bias = teacher->bias.item<double>();
    TORCH_CHECK(lessons == 2 && std::abs(bias + (accumulates ? 3.5 : 2.5)) < 1e-6,
                "the last bias is ", bias);
  }
  std::cout << c10::str("right as rank ", halay::rank(), resumes ? ", resumed" : "", " on ",
                        halay::device().type(), "\n");
}

}  // namespace

int main(int /*argc*/, char** argv) try {
  halay::init();
  work(argv[1]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
