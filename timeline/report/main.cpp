#include <cstring>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <iostream>

#include "support/command_line.h"
#include "support/text.h"
#include "timeline/report/findings/report.h"
#include "timeline/report/load/summarize.h"

namespace halay::report {
namespace {

Summary load(const std::string& path, const std::string& mended) {
  try {
    Summary summary = summarize(path);
    if (!mended.empty()) {
      write_mended(path, summary.reading, mended);
    } else if (summary.reading.end == ReadResult::End::Damaged) {
      throw BadFile(concat("it is damaged: it stops being JSON at byte ",
                           summary.reading.stopped_at, ". --mend FILE saves what comes before."));
    }
    return summary;
  } catch (const BadFile& error) {
    throw BadFile(concat(quote(path), ": ", error.what()));
  }
}

bool is_same_file(const std::string& a, const std::string& b) {
  std::error_code ignored;
  return !a.empty() && (a == b || std::filesystem::equivalent(a, b, ignored));
}

bool holds_json(const std::string& path) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return false;
  std::string word;
  std::ifstream(path) >> std::setw(8) >> word;
  if (word.starts_with("\xef\xbb\xbf")) word.erase(0, 3);
  return word.starts_with('[') || word.starts_with('{');
}

// `--html one.json many.json` must not cost the user a trace.
void check_outputs(const std::vector<std::string>& traces, const std::string& page,
                   const std::string& mended) {
  for (const std::string& trace : traces) {
    if (is_same_file(page, trace) || is_same_file(mended, trace)) {
      throw cli::UsageError(quote(trace) + " is to be read, and cannot be written too");
    }
  }
  if (is_same_file(page, mended))
    throw cli::UsageError("--html and --mend have the same file, " + quote(page));
  if (page.ends_with(".json") || holds_json(page))
    throw cli::UsageError("--html: " + quote(page) + " looks like a trace, not a page");
  if (!mended.empty() && traces.size() > 1) throw cli::UsageError("--mend takes one trace");
  std::error_code ignored;
  if (std::filesystem::is_regular_file(mended, ignored)) {
    throw cli::UsageError("--mend: " + quote(mended) + " exists already");
  }
}

int run(int argc, char** argv) {
  std::vector<std::string> traces;
  std::string page, mended;
  bool json = false;
  const std::vector<cli::Option> options{
      {"--json", cli::flag(json), "Print JSON instead of text"},
      {"--html", cli::text(page, "FILE"), "Also write one self-contained page with charts"},
      {"--mend", cli::text(mended, "FILE"),
       "Also write what is sound of a truncated or damaged trace"}};
  const cli::Program program{.name = "halay-report",
                             .description =
                                 "Says from a Halay timeline where the time goes, and what to do "
                                 "about it. Compares two traces, such as of 1 rank and of N.",
                             .groups = {{"Options", options}},
                             .operands = {"TRACE [TRACE]", &traces},
                             .version = HALAY_VERSION};
  const std::string answer = cli::parse(program, {argv + 1, argv + argc}).answer;
  if (!answer.empty()) {
    std::cout << answer;
    return 0;
  }
  if (traces.empty() || traces.size() > 2) {
    throw cli::UsageError(
        concat("it takes one trace or two, not ", traces.size(), "; see halay-report --help"));
  }
  check_outputs(traces, page, mended);

  Summary summary = load(traces.back(), mended);
  std::optional<Comparison> comparison;
  if (traces.size() == 2) {
    Summary baseline = load(traces.front(), "");
    if (baseline.size > summary.size) std::swap(baseline, summary);
    comparison = compare(std::move(baseline), summary);
  }
  const Report report = make_report(std::move(summary), std::move(comparison));
  std::cout << (json ? to_json(report) : to_text(report)) << std::flush;
  if (!std::cout)
    throw std::runtime_error(concat("cannot print the report: ", std::strerror(errno)));
  if (page.empty()) return 0;
  std::ofstream out(page, std::ios::binary);
  out << to_html(report);
  out.close();
  if (!out)
    throw std::runtime_error(concat("cannot write ", quote(page), ": ", std::strerror(errno)));
  return 0;
}

}  // namespace
}  // namespace halay::report

int main(int argc, char** argv) {
  try {
    return halay::report::run(argc, argv);
  } catch (const halay::cli::UsageError& error) {
    std::cerr << "halay-report: " << error.what() << '\n';
    return halay::cli::UsageError::kExitCode;
  } catch (const std::exception& error) {
    std::cerr << "halay-report: " << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
