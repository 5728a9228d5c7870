#include "timeline/report/output/phrases.h"

#include "timeline/report/summary/units.h"

namespace halay::report {

std::vector<const Summary*> traces_of(const Report& report) {
  if (!report.comparison) return {&report.summary};
  return {&report.comparison->baseline, &report.summary};
}

std::string describe_size(const Cost& tensor) {
  return tensor.count > 0 ? as_bytes(std::round(tensor.bytes / tensor.count)) : "-";
}

std::string note_on(std::string_view tensor) {
  return tensor.starts_with("optimizer.step") ? " (for all gradients)" : "";
}

std::string describe_job(const Summary& summary) {
  return concat(counted(summary.size, "rank"), " on ", counted(summary.hosts(), "host"),
                summary.basis == Basis::Whole ? "" : ", " + counted(summary.steps, "step"));
}

std::vector<Figure> list_figures(const Summary& summary) {
  const Sums& step = summary.step;
  const std::optional<double> overlap = summary.overlap(), bus = summary.bus_bytes_per_second();
  const std::optional<double> fill = summary.batch_fill();
  const double batches = step[Sum::Batches];
  return {{"Overlap",
           overlap ? concat(as_percent(*overlap), " of the ", as_time(step[Sum::Moving]),
                            " in which data moves is hidden")
           : bus   ? concat("unknown on GPUs, where data moves for ", as_time(step[Sum::Moving]))
                   : "no data moves between ranks"},
          {"Bus bandwidth", bus ? as_bytes(*bus) + "/s while it moves" : "none"},
          {"Fused batches",
           batches <= 0 ? "none"
                        : concat(rounded(batches), summary.basis == Basis::Whole ? "" : " a step",
                                 ", of ", counted(step[Sum::BatchTensors] / batches, "tensor"),
                                 " and ", as_bytes(step[Sum::BatchBytes] / batches),
                                 " each: ", fill ? as_percent(*fill) + " full" : "fusion is off")}};
}

std::string describe_stages(const Summary& summary) {
  if (summary.backwards == 0) return {};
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
