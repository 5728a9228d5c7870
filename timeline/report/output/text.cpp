#include <iomanip>

#include "timeline/report/output/changes.h"
#include "timeline/report/output/phrases.h"
#include "timeline/report/summary/units.h"

namespace halay::report {
namespace {

constexpr std::size_t kColumns = 100, kTensorsOnScreen = 5, kChangesOnScreen = 10;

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
    for (const Summary* each : traces_of(report))
      text += concat(std::setw(11), describe_part(*each, each->step, part));
    if (part != &Sums::time && summary.sees_all_waits())
      text += concat(std::setw(6), as_percent(summary.step.share((summary.step.*part)())));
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

std::string elastic_table(const ElasticSummary& job) {
  std::string text = describe_rounds(job) + '\n';
  if (const double total = job.time.total(); total > 0) {
    text += concat(padded("Time in training", 28), std::setw(11), as_time(total), '\n');
    for (const TimePart& part : list_time_parts(job.time)) {
      text += concat("  ", padded(part.label, 26), std::setw(11), as_time(part.time), std::setw(6),
                     as_percent(part.time / total), '\n');
    }
  }
  if (!job.changes.empty()) text += "Changes\n";
  for (const std::string& line : describe_changes(job, kChangesOnScreen))
    text += wrap("  - ", line);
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
    const OpName op = summary.optimizers.split(name);
    text += concat("  ", padded(as_name(op.plain) + note_on(op), 48), std::setw(10),
                   describe_size(cost), std::setw(11), as_time(cost.time), std::setw(11),
                   describe_waiting(summary, cost), '\n');
  }
  return text + '\n';
}

}  // namespace

std::string to_text(const Report& report) {
  std::string text;
  for (const Summary* summary : traces_of(report)) {
    text += concat(quote(summary->path), ": ", describe_job(*summary), '\n');
    for (const std::string& note : summary->notes) text += wrap("  ", note);
  }
  if (report.summary.elastic) text += '\n' + elastic_table(*report.summary.elastic);
  text += '\n' + step_table(report);
  for (const auto& [label, figure] : list_figures(report.summary))
    text += wrap(padded(label, 16), figure);
  text += '\n' + tensor_table(report.summary);
  if (report.comparison)
    text += wrap("", describe_scaling(report.summary, *report.comparison)) + '\n';
  if (report.findings.empty()) return text + wrap("", describe_no_findings(report.summary));
  text += "Findings\n";
  int number = 0;
  for (const Finding& finding : report.findings) {
    text += wrap(concat(++number, ". "), finding.title + '.') + wrap("   ", finding.evidence) +
            wrap("   Fix: ", finding.fix);
  }
  return text;
}

}  // namespace halay::report
