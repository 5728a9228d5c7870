#include "timeline/report/output/phrases.h"

#include "timeline/report/summary/units.h"

namespace halay::report {
namespace {

bool sees_all_data(const Summary& summary) {
  return summary.sees_all_waits() && !summary.filtered.batches;
}

std::string describe_overlap(const Summary& summary) {
  const std::string moving = as_time(summary.step[Sum::Moving]);
  if (const std::optional<double> overlap = summary.overlap())
    return concat(as_percent(*overlap), " of the ", moving, " in which data moves is hidden");
  if (!sees_all_data(summary)) return "unknown";
  if (summary.bus_bytes_per_second()) return "unknown on GPUs, where data moves for " + moving;
  return "no data moves between ranks";
}

std::string describe_bandwidth(const Summary& summary) {
  if (const std::optional<double> bus = summary.bus_bytes_per_second())
    return as_bytes(*bus) + "/s while it moves";
  return sees_all_data(summary) ? "none" : "unknown";
}

std::string describe_link(const Summary& summary, double rate) {
  const std::optional<Link> link = summary.slowest_link();
  return concat(
      "a host sends ", as_bit_rate(rate), " while data moves",
      link ? concat(": ", as_percent(rate / link->bytes_per_second), " of the ",
                    as_bit_rate(link->bytes_per_second), " that ", as_name(link->name), " reports")
           : "");
}

std::string describe_batches(const Summary& summary) {
  const Sums& step = summary.step;
  const double batches = step[Sum::Batches];
  if (summary.filtered.batches) return "unknown";
  if (batches <= 0) return "none";
  const std::optional<double> fill = summary.batch_fill();
  return concat(rounded(batches), summary.basis == Basis::Whole ? "" : " a step", ", of ",
                counted(step[Sum::BatchTensors] / batches, "tensor"), " and ",
                as_bytes(step[Sum::BatchBytes] / batches),
                " each: ", fill ? as_percent(*fill) + " full" : "fusion is off");
}

}  // namespace

std::vector<const Summary*> traces_of(const Report& report) {
  if (!report.comparison) return {&report.summary};
  return {&report.comparison->baseline, &report.summary};
}

std::string describe_size(const Cost& tensor) {
  return tensor.count > 0 ? as_bytes(std::round(tensor.bytes / tensor.count)) : "-";
}

std::string describe_no_findings(const Summary& summary) {
  if (summary.sees_all_waits() && !summary.filtered.any())
    return "No findings: none of the usual causes of slow training shows.";
  return "Nothing stands out in what the trace shows, but it cannot rule out all the usual causes "
         "of "
         "slow training. The note at the top says what it lacks.";
}

std::string describe_part(const Summary& summary, const Sums& step, double (Sums::*part)() const) {
  const double time = (step.*part)();
  if (summary.sees_all_waits() || part == &Sums::time) return as_time(time);
  return part == &Sums::waiting && step.share(time) >= 0.01 ? ">= " + as_time(time) : "unknown";
}

std::string describe_waiting(const Summary& summary, const Cost& tensor) {
  return summary.has_all_waits || summary.size < 2 ? as_time(tensor.waiting) : "unknown";
}

std::string note_on(const OpName& op) {
  const bool is_vote = op.plain == "optimizer.step";
  if (op.optimizer.empty()) return is_vote ? " (for all gradients)" : "";
  const std::string quoted = as_name(op.optimizer, 24);
  return concat(" (", is_vote ? "all gradients of " : "", quoted.substr(1, quoted.size() - 2), ')');
}

std::string describe_job(const Summary& summary) {
  return concat(counted(summary.size, "rank"), " on ", counted(summary.hosts(), "host"),
                summary.basis == Basis::Whole ? "" : ", " + counted(summary.steps, "step"));
}

std::vector<Figure> list_figures(const Summary& summary) {
  std::vector<Figure> figures{{"Overlap", describe_overlap(summary)},
                              {"Bus bandwidth", describe_bandwidth(summary)},
                              {"Fused batches", describe_batches(summary)}};
  if (const std::optional<double> rate = summary.link_bytes_per_second())
    figures.insert(figures.end() - 1, {"Between hosts", describe_link(summary, *rate)});
  if (summary.step[Sum::Sampled] > 0) {
    figures.push_back(
        {"Scheduler", concat("a rank waits for a core ", as_percent(summary.step.without_core()),
                             " of the time")});
  }
  return figures;
}

std::string describe_stages(const Summary& summary) {
  if (summary.backwards == 0 || summary.filtered.stages) return {};
  const Sums& step = summary.step;
  return concat("forward ", as_time(step[Sum::Forward]), ", backward ",
                as_time(step[Sum::Backward]), ", update ", as_time(step[Sum::Update]), ", other ",
                as_time(step[Sum::Other]));
}

std::string describe_scaling(const Summary& summary, const Comparison& c) {
  return concat("Scaling efficiency ", as_percent(c.efficiency), ": ", fixed(c.speed_up, 2),
                " times the speed, on ", counted(summary.size, "rank"), " against ",
                c.baseline.size, ". A step runs at ", as_percent(c.step_efficiency),
                " of its speed. ", c.explanation);
}

}  // namespace halay::report
