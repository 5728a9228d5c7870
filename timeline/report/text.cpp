#include <iomanip>

#include "timeline/report/phrases.h"
#include "timeline/report/units.h"

namespace halay::report {
namespace {

constexpr std::size_t kColumns = 100, kTensorsOnScreen = 5;

// Breaks at spaces. Lines after the first are indented as far as `lead` is long.
std::string wrap(const std::string& lead, std::string_view text) {
  std::string out = lead;
  for (const std::size_t room = kColumns - lead.size(); text.size() > room;) {
    std::size_t cut = text.rfind(' ', room);
    if (cut == std::string_view::npos) cut = text.find(' ');
    if (cut == std::string_view::npos) break;
    out.append(text.substr(0, cut)).append(1, '\n').append(lead.size(), ' ');
    text.remove_prefix(cut + 1);
  }
  return out.append(text).append(1, '\n');
}

std::string padded(const std::string& text, int width) {
  return concat(std::left, std::setw(width), text);
}

std::string step_table(const Report& report) {
  const Summary& summary = report.summary;
  std::string text;
  if (report.comparison) {
    text = concat(std::setw(39), counted(report.comparison->baseline.size, "rank"), std::setw(11),
                  counted(summary.size, "rank"), '\n');
  }
  const auto row = [&](const std::string& label, double (Sums::*part)() const) {
    text += padded(label, 28);
    if (report.comparison)
      text += concat(std::setw(11), as_time((report.comparison->baseline.step.*part)()));
    const double time = (summary.step.*part)();
    text += concat(std::setw(11), as_time(time));
    if (part != &Sums::time) text += concat(std::setw(6), as_percent(summary.step.share(time)));
    text += '\n';
  };
  row(summary.basis == Basis::Whole ? "Time" : "Step time", &Sums::time);
  row("  compute", &Sums::compute);
  if (const std::string stages = describe_stages(summary); !stages.empty())
    text += wrap("    ", stages);
  row("  communication, not hidden", &Sums::communication);
  row("  waiting for other ranks", &Sums::waiting);
  return text;
}

std::string tensor_table(const Summary& summary) {
  if (summary.tensors.empty()) return {};
  std::string text =
      concat(padded(summary.basis == Basis::Whole ? "Costliest tensors"
                                                  : "Costliest tensors, for each step",
                    50),
             std::setw(10), "size", std::setw(11), "transfer", std::setw(11), "waiting", '\n');
  for (std::size_t i = 0; i < std::min(summary.tensors.size(), kTensorsOnScreen); ++i) {
    const auto& [name, cost] = summary.tensors[i];
    text += concat("  ", padded(as_name(name) + remark_on(name), 48), std::setw(10),
                   cost.count > 0 ? as_bytes(std::round(cost.bytes / cost.count)) : "-",
                   std::setw(11), as_time(cost.time), std::setw(11), as_time(cost.waiting), '\n');
  }
  return text + '\n';
}

}  // namespace

std::string remark_on(std::string_view tensor) {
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

std::string to_text(const Report& report) {
  std::string text;
  for (const Summary* summary :
       {report.comparison ? &report.comparison->baseline : nullptr, &report.summary}) {
    if (summary == nullptr) continue;
    text += concat(quote(summary->path), ": ", describe_job(*summary), '\n');
    for (const std::string& note : summary->notes) text += wrap("  ", note);
  }
  text += '\n' + step_table(report);
  for (const auto& [label, figure] : list_figures(report.summary))
    text += wrap(padded(label, 16), figure);
  text += '\n' + tensor_table(report.summary);
  if (report.comparison)
    text += wrap("", describe_scaling(report.summary, *report.comparison)) + '\n';
  if (report.findings.empty()) return concat(text, kNoFindings, '\n');
  text += "Findings\n";
  int number = 0;
  for (const Finding& finding : report.findings) {
    text += wrap(concat(++number, ". "), finding.title + '.') + wrap("   ", finding.evidence) +
            wrap("   Fix: ", finding.fix);
  }
  return text;
}

}  // namespace halay::report
