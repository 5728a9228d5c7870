#pragma once

// A state as a record of bytes and a list of dense tensors. The record has all but their values.

#include <c10/util/flat_hash_map.h>

#include <vector>

#include "torch_ops/elastic/walks/walker.h"

namespace halay::detail {

/// What both directions have.
class RecordWalker : public Walker {
 public:
  /// The state's own tensors, tied ones only once. The caller moves their values.
  const std::vector<at::Tensor>& listed() const { return listed_; }

  bool has_values() const override { return true; }

 protected:
  /// Its place in listed(), or -1.
  std::int64_t position_of(const at::Tensor& tensor) const;
  void list(const at::Tensor& tensor);
  void clear_list();

 private:
  std::vector<at::Tensor> listed_;
  ska::flat_hash_map<const void*, std::int64_t> positions_;
};

/// Throws InvalidArgument for a tensor that is neither dense nor sparse COO, or on another device.
class RecordWriter final : public RecordWalker {
 public:
  const std::string& record() const { return record_; }

  /// Lets go of the tensors, and keeps its own memory for the next walk.
  void clear();

  void label(std::string_view name, std::string_view fact, std::int64_t number) override;
  void bytes(std::span<std::byte> bytes) override;
  void tensor(at::Tensor& tensor, Holding holding, const at::Tensor& neighbour) override;

 private:
  void write_dense(const at::Tensor& tensor);
  void write_numbers(at::IntArrayRef numbers);

  std::string record_;
  std::string_view last_name_;
};

/// Gives each tensor the recorded shape and type, and keeps its memory if that fits. Throws
/// InvalidUsage at a label that is not the recorded one.
class RecordReader final : public RecordWalker {
 public:
  enum class Source : std::uint8_t { ThisProcess, AnotherRank, RankWithSameCommit };

  /// `record` must outlive it.
  RecordReader(std::string_view record, Source source) : rest_(record), source_(source) {}

  bool loads() const override { return true; }
  bool loads_same_commit() const override { return source_ == Source::RankWithSameCommit; }
  void label(std::string_view name, std::string_view fact, std::int64_t number) override;
  void bytes(std::span<std::byte> bytes) override;
  void tensor(at::Tensor& tensor, Holding holding, const at::Tensor& neighbour) override;

 private:
  void read_dense(at::Tensor& tensor, Holding holding, const at::Tensor& neighbour);
  void read_sparse(at::Tensor& tensor, Holding holding, const at::Tensor& neighbour);
  at::DimVector read_numbers();

  std::string_view rest_;
  Source source_;
};

}  // namespace halay::detail
