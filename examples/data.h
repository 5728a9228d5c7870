#pragma once

// The examples' input files. Everything here throws std::runtime_error, naming the file.

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

/// The most bytes that either reader takes in.
inline constexpr std::size_t kMostInputBytes = std::size_t{1} << 30;

/// The text of files, and of the text files under folders, in the order of their names. Byte order
/// marks are dropped, UTF-16 becomes UTF-8 and line ends become "\n". In folders, hidden entries
/// and binary files are skipped.
std::string read_text(const std::vector<std::string>& paths);

/// An array of bytes in the IDX format of MNIST.
struct IdxArray {
  std::vector<std::int64_t> shape;
  std::vector<std::uint8_t> values;
};

/// Reads `folder`/`stem`-idxN-ubyte with N = `dimensions`, gzipped or not. The name may end in
/// ".gz", and have ".idx" for "-idx", as some unpackers leave it.
IdxArray read_idx(const std::filesystem::path& folder, const std::string& stem, int dimensions);
