// A generator may be meant to agree on all ranks, or to differ. Only its state tells which.

#include "torch_ops/elastic/generator_handler.h"

#include <ATen/CPUGeneratorImpl.h>
#include <halay/torch/objects.h>

#include <algorithm>
#include <mutex>

#include "support/text.h"
#include "torch_ops/elastic/call_order.h"
#include "torch_ops/elastic/record.h"
#include "torch_ops/elastic/trained_states.h"

namespace halay::detail {
namespace {

// get_state() would allocate a tensor.
void walk_generator(Walker& walker, at::Generator& generator) {
  const std::scoped_lock lock(generator.mutex());
  if (!generator.device().is_cpu()) {
    const std::uint64_t seed = walker.pass(generator.current_seed());
    const std::uint64_t offset = walker.pass(generator.get_offset());
    if (!walker.loads()) return;
    generator.set_current_seed(seed);
    generator.set_offset(offset);
    return;
  }
  at::CPUGeneratorImpl& cpu = *generator.get<at::CPUGeneratorImpl>();
  at::mt19937 engine = cpu.engine();
  at::mt19937_data_pod data = engine.data();
  std::optional<float> next_float = cpu.next_float_normal_sample();
  std::optional<double> next_double = cpu.next_double_normal_sample();
  walker.values(data.seed_, data.left_, data.seeded_, data.next_, data.state_);
  if (walker.presence(next_float)) walker.values(*next_float);
  if (walker.presence(next_double)) walker.values(*next_double);
  if (!walker.loads()) return;
  engine.set_data(data);
  cpu.set_engine(engine);
  cpu.set_next_float_normal_sample(next_float);
  cpu.set_next_double_normal_sample(next_double);
}

class GeneratorHandler final : public elastic::Handler {
 public:
  GeneratorHandler(at::Generator generator, std::string name)
      : generator_(std::move(generator)), name_(std::move(name)) {
    // Room for the two numbers that come and go, so that no later save() allocates.
    const std::size_t most = present().size() + sizeof(float) + sizeof(double);
    saved_.reserve(most);
    saved_before_.reserve(most);
  }

  void save() override {
    if (present() == saved_) return;
    std::swap(saved_, saved_before_);
    saved_ = writer_.record();
  }

  void restore() override { load(saved_); }

  // A failure inside a commit leaves some ranks one commit behind rank 0.
  void sync() override {
    const std::string own = present();
    const std::string newest = broadcast_object(own, 0, {name_ + ".newest"});
    const std::string before = broadcast_object(saved_before_, 0, {name_ + ".before"});
    const bool agrees = own == newest || own == before;
    const bool is_new = CallOrder::get().is_newcomer() || TrainedStates::get().is_behind();
    const bool objects = !agrees && !is_new;
    const std::vector<std::string> objections =
        allgather_object(objects ? "differs" : "", {name_ + ".agreement"});
    if (std::ranges::all_of(objections, &std::string::empty)) load(newest);
  }

 private:
  const std::string& present() {
    writer_.clear();
    walk_generator(writer_, generator_);
    return writer_.record();
  }

  void load(std::string_view record) {
    RecordReader reader(record, RecordReader::Source::ThisProcess);
    walk_generator(reader, generator_);
  }

  at::Generator generator_;
  const std::string name_;
  RecordWriter writer_;
  std::string saved_, saved_before_;
};

}  // namespace

std::shared_ptr<elastic::Handler> make_generator_handler(at::Generator generator,
                                                         const std::string& name) {
  if (!generator.defined() || !(generator.device().is_cpu() || generator.device().is_cuda())) {
    throw Error(ErrorCode::InvalidArgument, concat("elastic::State: the generator ", quote(name),
                                                   " must be one of cpu or cuda"));
  }
  return std::make_shared<GeneratorHandler>(std::move(generator), "elastic.generator." + name);
}

}  // namespace halay::detail
