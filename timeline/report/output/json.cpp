#include <nlohmann/json.hpp>

#include <cmath>

#include "timeline/report/findings/report.h"
#include "timeline/report/output/changes.h"

namespace halay::report {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::size_t kLinesInJson = 20;

template <typename T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

double milliseconds(double microseconds) {
  return std::round(microseconds * 1e3) / 1e6;
}

std::int64_t as_integer(double count) {
  return std::llround(std::min(count, 1e18));
}

Json split(const Sums& step) {
  return {{"time_ms", milliseconds(step.time())},
          {"compute_ms", milliseconds(step.compute())},
          {"communication_ms", milliseconds(step.communication())},
          {"waiting_ms", milliseconds(step.waiting())},
          {"forward_ms", milliseconds(step[Sum::Forward])},
          {"backward_ms", milliseconds(step[Sum::Backward])},
          {"update_ms", milliseconds(step[Sum::Update])},
          {"other_ms", milliseconds(step[Sum::Other])},
          {"moving_ms", milliseconds(step[Sum::Moving])}};
}

Json or_null(const std::string& text) {
  return text.empty() ? Json() : Json(text);
}

Json describe_cpu(const Sums& step) {
  if (step[Sum::Sampled] <= 0) return {};
  return {{"running", step.load(Sum::Running)},
          {"all_processes", step.load(Sum::AllProcesses)},
          {"without_core", step.without_core()}};
}

Json describe_link_between_hosts(const Summary& summary) {
  const std::optional<double> rate = summary.link_bytes_per_second();
  if (!rate) return {};
  const std::optional<Link> link = summary.slowest_link();
  return {{"bytes_per_second", *rate},
          {"interface", link ? Json(link->name) : Json()},
          {"reported_bytes_per_second", link ? Json(link->bytes_per_second) : Json()}};
}

Json describe_pauses(const Summary& summary) {
  const std::array places{"",       "between_steps",  "forward",      "backward",
                          "update", "after_backward", "communication"};
  Json pauses = Json::array();
  for (const Pause& pause : summary.pauses) {
    Json steps = Json::array();
    for (const double step : pause.steps) steps.push_back(as_integer(step));
    pauses.push_back({{"steps", std::move(steps)},
                      {"count", as_integer(pause.count)},
                      {"time_ms", milliseconds(pause.length)},
                      {"ranks", pause.ranks},
                      {"place", or_null(places[static_cast<int>(pause.place)])},
                      {"span", or_null(pause.span)},
                      {"warm_up", pause.is_warm_up}});
  }
  return pauses;
}

Json describe_elastic_job(const Summary& summary) {
  if (!summary.elastic) return {};
  const ElasticSummary& job = *summary.elastic;
  const double total = job.time.total();
  Json time{{"total_ms", milliseconds(total)}};
  for (const TimePart& part : list_time_parts(job.time))
    time[std::string(part.key) + "_ms"] = milliseconds(part.time);
  Json changes = Json::array();
  for (const Change& change : job.changes) {
    changes.push_back({{"at_ms", milliseconds(change.time)},
                       {"round", change.round},
                       {"ranks_before", change.size_before},
                       {"ranks", change.size},
                       {"left", change.left},
                       {"came", change.came},
                       {"cause", or_null(change.cause)},
                       {"lost_ms", milliseconds(change.lost)},
                       {"steps_rolled_back", as_integer(change.steps_rolled_back)}});
  }
  return {{"rounds", as_integer(job.rounds)},
          {"round", summary.round},
          {"workers", summary.workers},
          {"useful_share", total > 0 ? Json(job.time.useful / total) : Json()},
          {"time", std::move(time)},
          {"changes", std::move(changes)}};
}

Json describe(const Summary& summary) {
  Json tensors = Json::array(), spans = Json::array(), ranks = Json::array();
  for (const auto& [name, cost] : summary.tensors) {
    if (tensors.size() == kLinesInJson) break;
    tensors.push_back({{"name", name},
                       {"optimizer", or_null(summary.optimizers.split(name).optimizer)},
                       {"bytes", as_integer(cost.count > 0 ? cost.bytes / cost.count : 0)},
                       {"transfer_ms", milliseconds(cost.time)},
                       {"waiting_ms", milliseconds(cost.waiting)}});
  }
  for (const auto& [name, cost] : summary.spans) {
    if (spans.size() == kLinesInJson) break;
    spans.push_back({{"name", name}, {"time_ms", milliseconds(cost.time)}});
  }
  for (const auto& [number, rank] : summary.ranks) {
    ranks.push_back({{"rank", number},
                     {"host", rank.host},
                     {"step", rank.steps > 0 ? split(rank.step) : Json()},
                     {"cpu", describe_cpu(rank.step)}});
  }
  const double batches = summary.step[Sum::Batches];
  const auto each_batch = [&](Sum sum) { return batches > 0 ? summary.step[sum] / batches : 0; };
  const std::array bases{"whole", "backwards", "steps"};
  return {{"file", summary.path},
          {"ranks", summary.size},
          {"hosts", summary.hosts()},
          {"truncated", summary.reading.end != ReadResult::End::Whole},
          {"dropped_events", as_integer(summary.dropped)},
          {"filtered", summary.filtered_kinds()},
          {"sees_all_waits", summary.sees_all_waits()},
          {"language", summary.language ? Json(name_of(*summary.language)) : Json()},
          {"notes", summary.notes},
          {"basis", bases[static_cast<int>(summary.basis)]},
          {"steps", as_integer(summary.steps)},
          {"steps_per_epoch", or_null(summary.steps_per_epoch)},
          {"step", split(summary.step)},
          {"pauses", describe_pauses(summary)},
          {"overlap", or_null(summary.overlap())},
          {"bus_bytes_per_second", or_null(summary.bus_bytes_per_second())},
          {"link", describe_link_between_hosts(summary)},
          {"batches",
           {{"per_step", batches},
            {"tensors", each_batch(Sum::BatchTensors)},
            {"bytes", each_batch(Sum::BatchBytes)},
            {"fill", or_null(summary.batch_fill())}}},
          {"tensors", std::move(tensors)},
          {"spans", std::move(spans)},
          {"elastic", describe_elastic_job(summary)},
          {"by_rank", std::move(ranks)}};
}

}  // namespace

std::string to_json(const Report& report) {
  Json json = describe(report.summary);
  if (const auto& c = report.comparison) {
    const std::array works{"epoch", "run", "step"};
    json["comparison"] = {
        {"scaling_efficiency", c->efficiency},   {"speed_up", c->speed_up},
        {"step_efficiency", c->step_efficiency}, {"same_work", works[static_cast<int>(c->work)]},
        {"explanation", c->explanation},         {"baseline", describe(c->baseline)}};
  }
  const auto& [sharded, power_sgd, fp16] = report.forecast;
  json["expected_step_ms"] = {
      {"sharded", sharded ? Json(milliseconds(sharded->step)) : Json()},
      {"power_sgd", power_sgd ? Json(milliseconds(power_sgd->step)) : Json()},
      {"fp16", fp16 ? Json(milliseconds(*fp16)) : Json()}};
  json["straggler"] = or_null(report.straggler);
  Json& findings = json["findings"] = Json::array();
  for (const auto& [id, title, evidence, fix] : report.findings) {
    findings.push_back({{"id", id}, {"title", title}, {"evidence", evidence}, {"fix", fix}});
  }
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace halay::report
