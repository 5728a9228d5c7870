#pragma once

#include <nlohmann/json.hpp>

#include <numeric>
#include <string>
#include <vector>

namespace halay::test {

/// The trace of a job with a distributed optimizer, in which every rank takes the same steps. Times
/// are milliseconds.
struct MadeUpJob {
  using Json = nlohmann::json;

  int ranks = 2, hosts = 1, steps = 6;
  const char* language = "python";
  bool on_gpus = false, is_elastic = false;
  /// Eight matrices and a vector, of 32 MB and 40 kB.
  Json optimizer = Json::parse(R"({"suffix": "", "name": "AdamW", "class": "AdamW",
      "exchange": "allreduce", "sharding": "elements", "rows": [1000, 10000], "columns": [1000, 1],
      "element_bytes": [4, 4], "counts": [8, 1], "wire_bytes": 32040000, "sparse": 0})");
  Json second_optimizer{};  ///< How it differs from the first, if there is one.

  double other = 0, forward = 20, backward = 40, update = 32;
  double waiting = 0;  ///< For the next rank, in the vote.
  /// The gradients move in four batches for `moving`, of which the last `blocked` follow backward.
  double moving = 8, blocked = 8;
  double first_batch_slower = 0;  ///< It begins so much earlier still.
  const char* collective = "allreduce";
  double arithmetic = 0;  ///< In synchronize().
  bool calls_synchronize = false;
  double gather = 0;
  double percent_without_core = 0;
  /// With PowerSGD: so many steps take a second longer, and send no factors.
  int exact_steps = 0;

  std::string trace() const {
    Json events = Json::array();
    const Writer launcher{*this, events, 999'998};
    if (is_elastic) {
      launcher.add("M", "", "process_name", 0, {{"halay_format", 2}});
      std::vector<int> workers(ranks);
      std::iota(workers.begin(), workers.end(), 0);
      launcher.add("i", "", "ROUND", 0, {{"round", 1}, {"workers", workers}});
    }
    for (int rank = 0; rank < ranks; ++rank) {
      Writer writer{*this, events, rank};
      writer.begin();
      for (int step = 1; step <= steps; ++step) writer.step(step);
      writer.add("i", "", is_elastic ? "ROUND_END" : "TIMELINE_END", 0, {{"reason", "stop"}});
    }
    if (is_elastic) launcher.add("i", "", "TIMELINE_END", 0, {{"reason", "stop"}});
    return events.dump();
  }

 private:
  struct Writer {
    const MadeUpJob& job;
    Json& events;
    int rank;
    double now = 0;

    // An event that ends `ago`.
    void add(const char* phase, const char* category, const char* name, double length, Json args,
             double ago = 0) const {
      Json event{{"ph", phase}, {"cat", category}, {"name", name}, {"pid", rank + 1}};
      event["ts"] = 1000 * (now - ago - length);
      if (*phase == 'X') event["dur"] = 1000 * length;
      if (*phase == 'b') args["duration_us"] = 1000 * length;
      event["args"] = std::move(args);
      events.push_back(std::move(event));
    }

    void begin() const {
      const int machine = rank - rank % (job.ranks / job.hosts);
      add(job.is_elastic ? "i" : "M", "", job.is_elastic ? "ROUND_BEGIN" : "process_name", 0,
          {{"halay_format", 1},
           {"round", 1},
           {"rank", rank},
           {"ranks", job.ranks},
           {"machine", machine},
           {"sees_autograd", 1},
           {"language", job.language}});
      if (job.on_gpus) add("M", "", "thread_name", 0, {{"uuid", std::to_string(rank)}});
      Json optimizer{{"members", job.ranks}};
      optimizer.update(job.optimizer);
      add("i", "", "OPTIMIZER", 0, optimizer);
      if (job.second_optimizer.is_null()) return;
      optimizer.update(job.second_optimizer);
      optimizer["suffix"] = "#2";
      add("i", "", "OPTIMIZER", 0, optimizer);
    }

    void stage(const char* name, double length) {
      now += length;
      add("X", "training", name, length, Json::object());
    }

    void wait(const char* op, const char* collective, double length, double waiting) {
      now += length;
      add("X", "blocked", "BLOCKED", length,
          {{"tensor", op},
           {"collective", collective},
           {"bytes", 1'000'000},
           {"last_rank", (rank + 1) % job.ranks},
           {"waiting_us", 1000 * waiting}});
    }

    void batch(const char* op, const char* collective, double bytes, double length,
               double ago) const {
      Json args{{"collective", collective}, {"bytes", bytes}, {"batch", 0}};
      add("b", "tensor", op, length, args, ago);
      args.update({{"members", job.ranks}, {"hosts", job.hosts}, {"count", 1}});
      add("b", "batch", "FUSED_BATCH", length, args, ago);
    }

    void step(int number) {
      const double begin = now, more = number <= job.exact_steps ? 1000 : 0;
      const double bytes =
          job.optimizer.value("wire_bytes", 32e6) * (job.second_optimizer.is_null() ? 1 : 2);
      stage("OTHER", job.other);
      stage("FORWARD", job.forward);
      stage("BACKWARD", job.backward);
      stage(job.calls_synchronize ? "OTHER" : "UPDATE", 0);

      wait("optimizer.step", "allreduce", job.waiting, job.waiting);
      wait("grad.weight", job.collective, job.blocked + more, 0);
      const double each = (job.moving + more) / 4;
      const bool compresses = job.exact_steps > 0 && more == 0;
      for (int later = 3; later >= 0; --later) {
        batch(compresses ? "optimizer.factors.0" : "grad.weight", job.collective,
              compresses ? 1e5 : bytes / 4, each + (later == 3 ? job.first_batch_slower : 0),
              later * each);
      }
      now += job.arithmetic;
      add("X", "training", "SYNCHRONIZE", job.waiting + job.blocked + more + job.arithmetic,
          Json::object());

      now += job.update;
      if (job.gather > 0) {
        wait("optimizer.weights.0", "allgather", job.gather, 0);
        batch("optimizer.weights.0", "allgather", bytes, job.gather, 0);
      }
      add("X", "training", "UPDATE", job.update + job.gather, Json::object());
      add("C", "", "CPU_PERCENT", 0, {{"longest_waiting", job.percent_without_core}});
      add("X", "training", "STEP", now - begin, {{"step", number}});
    }
  };
};

}  // namespace halay::test
