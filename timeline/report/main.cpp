#include <CLI/CLI.hpp>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <iostream>

#include "support/text.h"
#include "timeline/report/findings/report.h"

namespace halay::report {
namespace {

constexpr int kUsage = 2;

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
      throw CLI::ValidationError(quote(trace), "it is to be read, and cannot be written too");
    }
  }
  if (is_same_file(page, mended)) throw CLI::ValidationError("--html", "--mend has the same file");
  if (page.ends_with(".json") || holds_json(page))
    throw CLI::ValidationError("--html", quote(page) + " looks like a trace, not a page");
  if (!mended.empty() && traces.size() > 1)
    throw CLI::ValidationError("--mend", "it takes one trace");
  std::error_code ignored;
  if (std::filesystem::is_regular_file(mended, ignored)) {
    throw CLI::ValidationError("--mend", quote(mended) + " exists already");
  }
}

int run(int argc, char** argv) {
  CLI::App app("Says from a Halay timeline where the time goes, and what to do about it.",
               "halay-report");
  app.set_version_flag("-v,--version", "halay-report " HALAY_VERSION);
  std::vector<std::string> traces;
  std::string page, mended;
  bool json = false;
  app.add_option("timeline", traces, "A trace, or two to compare, such as of 1 rank and of N")
      ->required()
      ->expected(1, 2)
      ->type_name("FILE");
  app.add_flag("--json", json, "Print JSON instead of text");
  app.add_option("--html", page, "Also write one self-contained page with charts")
      ->type_name("FILE");
  app.add_option("--mend", mended, "Also write what is sound of a truncated or damaged trace")
      ->type_name("FILE");
  try {
    app.parse(argc, argv);
    check_outputs(traces, page, mended);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsage;
  }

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
  } catch (const std::exception& error) {
    std::cerr << "halay-report: " << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
