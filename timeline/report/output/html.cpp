// One page without scripts. Every text from a trace goes through escape().

#include "timeline/report/output/changes.h"
#include "timeline/report/output/phrases.h"
#include "timeline/report/summary/units.h"

namespace halay::report {
namespace {

constexpr std::size_t kTensorsOnPage = 20, kRanksOnPage = 64, kLongestNameOnPage = 200;

constexpr std::string_view kHead = R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif; }
body { max-width: 58rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.5rem; margin-bottom: 0; } h2 { font-size: 1.15rem; margin: 2rem 0 .5rem; }
h3 { font-size: 1rem; margin: 0; } p { margin: .3rem 0; }
.note { opacity: .75; }
.finding { border-left: 4px solid #d55e00; background: #d55e0014; padding: .6rem 1rem; margin: .6rem 0; }
table { border-collapse: collapse; width: 100%; }
th, td { text-align: left; padding: .15rem .8rem .15rem 0; border-bottom: 1px solid #8883; }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums; }
.bar { width: 45%; } svg { display: block; width: 100%; } .bar svg { height: 1rem; }
.key svg { display: inline; width: .8rem; height: .8rem; margin-right: .3rem; } .key span { margin-right: 1.2rem; }
.compute { fill: #0072b2; } .communication { fill: #e69f00; } .waiting { fill: #cc79a7; }
text { fill: currentColor; font-size: 12px; } line { stroke: #8886; }
</style>
)";

struct Part {
  const char* style;
  const char* label;
  double (Sums::*time)() const;
};

constexpr std::array<Part, 3> kParts{
    {{"compute", "compute", &Sums::compute},
     {"communication", "communication, not hidden", &Sums::communication},
     {"waiting", "waiting for other ranks", &Sums::waiting}}};

std::string escape(std::string_view text) {
  std::string out;
  for (const char c : text) {
    const bool is_markup = std::string_view("<>&\"'").find(c) != std::string_view::npos;
    out += is_markup ? concat("&#", int{c}, ';') : std::string(1, c);
  }
  return out;
}

std::string element(std::string_view tag, std::string_view text, std::string_view style = "") {
  return concat('<', tag, style.empty() ? "" : concat(" class=\"", style, '"'), '>', escape(text),
                "</", tag, ">\n");
}

std::string rectangle(const Part& part, double time, double x, double y, double width,
                      double height) {
  return concat("<rect class=\"", part.style, "\" x=\"", fixed(x, 2), "\" y=\"", fixed(y, 2),
                "\" width=\"", fixed(width, 2), "\" height=\"", fixed(height, 2), "\"><title>",
                part.label, ": ", as_time(time), "</title></rect>");
}

// A cell with the times of kParts side by side.
std::string bar(const std::array<double, 3>& times, double longest) {
  std::string html = R"(<td class="bar"><svg viewBox="0 0 100 1" preserveAspectRatio="none">)";
  double x = 0;
  for (std::size_t i = 0; i < times.size() && longest > 0; ++i) {
    html += rectangle(kParts[i], times[i], x, 0, 100 * times[i] / longest, 1);
    x += 100 * times[i] / longest;
  }
  return html + "</svg></td>";
}

std::string key() {
  std::string html = "<p class=\"key\">";
  for (const Part& part : kParts) {
    html += concat(R"(<span><svg viewBox="0 0 1 1"><rect width="1" height="1" class=")", part.style,
                   "\"/></svg>", part.label, "</span>");
  }
  return html + "</p>\n";
}

struct StepRow {
  std::string label;
  const Summary* summary;
  const Sums* step;
};
using Steps = std::vector<StepRow>;

std::string steps_table(const Steps& steps) {
  double longest = 0;
  for (const auto& [label, summary, step] : steps) longest = std::max(longest, step->time());
  std::string html = "<table><tr><th><th>";
  for (const char* title : {"in all", "compute", "communication", "waiting"})
    html += element("th", title, "number");
  for (const auto& [label, summary, step] : steps) {
    html += "<tr>" + element("td", label) +
            bar({step->compute(), step->communication(), step->waiting()}, longest) +
            element("td", as_time(step->time()), "number");
    for (const Part& part : kParts)
      html += element("td", describe_part(*summary, *step, part.time), "number");
  }
  return html + "</table>\n";
}

// Of many ranks, those that compute longest.
std::string ranks_table(const Summary& summary) {
  std::vector<std::pair<double, int>> ranks;
  for (const auto& [number, rank] : summary.ranks) {
    if (rank.steps > 0) ranks.emplace_back(-rank.step.compute(), number);
  }
  const bool is_cut = ranks.size() > kRanksOnPage;
  if (is_cut) {
    std::ranges::sort(ranks);
    ranks.resize(kRanksOnPage);
  }
  Steps steps;
  for (const auto& [time, number] : ranks)
    steps.emplace_back(concat("rank ", number), &summary, &summary.ranks.at(number).step);
  return element("h2", is_cut ? concat("The ", kRanksOnPage, " slowest ranks") : "Each rank") +
         steps_table(steps);
}

std::string series_chart(const Summary& summary) {
  constexpr double kLeft = 70, kWidth = 830, kTop = 10, kHeight = 180;
  double longest = 0;
  for (const Sums& step : summary.series) longest = std::max(longest, step.time());
  if (longest <= 0) return {};
  std::string html =
      element("h2", "Step by step") +
      R"(<svg id="series" viewBox="0 0 900 215" role="img" aria-label="The time of each step">)";
  for (const double share : {0.0, 0.5, 1.0}) {
    const double y = kTop + kHeight * (1 - share);
    html += concat("<line x1=\"", kLeft, R"(" x2="900" y1=")", y, "\" y2=\"", y,
                   R"("/><text text-anchor="end" x=")", kLeft - 6, "\" y=\"", y + 4, "\">",
                   as_time(share * longest), "</text>");
  }
  const double width = kWidth / static_cast<double>(summary.series.size());
  double x = kLeft;
  html += R"(<g shape-rendering="crispEdges">)";
  for (const Sums& step : summary.series) {
    double y = kTop + kHeight;
    for (const Part& part : kParts) {
      const double time = (step.*part.time)(), height = kHeight * time / longest;
      html += rectangle(part, time, x, y -= height, width > 5 ? width - 1 : width + 0.01, height);
    }
    x += width;
  }
  return concat(
      html, "</g><text x=\"", kLeft,
      R"(" y="208">step 2</text><text text-anchor="end" x="900" y="208">step )",
      fixed(summary.steps, 0), "</text></svg>\n",
      summary.steps_per_point > 1
          ? element("p", concat("Each bar is the mean of ", summary.steps_per_point, " steps."),
                    "note")
          : "");
}

std::string elastic_section(const ElasticSummary& job) {
  constexpr std::size_t kChangesOnPage = 100;
  std::string html = element("h2", describe_rounds(job));
  if (const double total = job.time.total(); total > 0) {
    html += "<table id=\"elastic\">";
    for (const TimePart& part : list_time_parts(job.time)) {
      html += "<tr>" + element("td", part.label) + element("td", as_time(part.time), "number") +
              element("td", as_percent(part.time / total), "number");
    }
    html += "</table>\n";
  }
  for (const std::string& line : describe_changes(job, kChangesOnPage)) html += element("p", line);
  return html;
}

std::string tensors_table(const Summary& summary) {
  if (summary.tensors.empty()) return {};
  const Cost& worst = summary.tensors.front().cost;
  std::string html = element("h2", "Costliest tensors") + "<table id=\"tensors\"><tr><th><th>";
  for (const char* title : {"size", "transfer", "waiting"}) html += element("th", title, "number");
  for (std::size_t i = 0; i < std::min(summary.tensors.size(), kTensorsOnPage); ++i) {
    const Cost& cost = summary.tensors[i].cost;
    const OpName op = summary.optimizers.split(summary.tensors[i].name);
    const std::string& name = op.plain;
    const bool is_plain = name.size() <= kLongestNameOnPage &&
                          std::ranges::none_of(name, [](unsigned char c) { return c < ' '; });
    html +=
        "<tr>" +
        element("td", (is_plain ? name : as_name(name, kLongestNameOnPage)) + note_on(op), "name") +
        bar({0, cost.time, cost.waiting}, worst.time + worst.waiting) +
        element("td", describe_size(cost), "number") + element("td", as_time(cost.time), "number") +
        element("td", describe_waiting(summary, cost), "number");
  }
  return html + "</table>\n";
}

}  // namespace

std::string to_html(const Report& report) {
  const Summary& summary = report.summary;
  std::string html =
      concat(kHead, element("title", "Halay: " + summary.path), element("h1", "Halay report"));
  Steps steps;
  for (const Summary* each : traces_of(report)) {
    html += element("p", concat(each->path, ": ", describe_job(*each)));
    for (const std::string& note : each->notes) html += element("p", note, "note");
    steps.emplace_back(counted(each->size, "rank"), each, &each->step);
  }

  html += element("h2", "Findings");
  if (report.findings.empty()) html += element("p", describe_no_findings(summary));
  for (const Finding& finding : report.findings) {
    html += concat("<div class=\"finding\">", element("h3", finding.title),
                   element("p", finding.evidence), element("p", "Fix: " + finding.fix), "</div>\n");
  }

  if (summary.elastic) html += elastic_section(*summary.elastic);
  html += element("h2", summary.basis == Basis::Whole ? "Time" : "Step time") + key() +
          steps_table(steps);
  if (!summary.sees_all_waits()) {
    html += element(
        "p", "The bars show the waits that the trace lacks as compute or communication.", "note");
  }
  if (report.comparison) html += element("p", describe_scaling(summary, *report.comparison));
  std::vector<Figure> figures = list_figures(summary);
  if (const std::string stages = describe_stages(summary); !stages.empty())
    figures.insert(figures.begin(), {"Compute", stages});
  for (const auto& [label, text] : figures)
    html += concat("<p><b>", label, ":</b> ", escape(text), "</p>\n");
  return html + series_chart(summary) + ranks_table(summary) + tensors_table(summary) + "</html>\n";
}

}  // namespace halay::report
