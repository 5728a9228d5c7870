#include <zlib.h>

#include "examples/data.h"
#include "tests/support/errors.h"
#include "tests/support/scratch.h"

namespace halay::test {
namespace {

using namespace std::string_literals;

template <typename Action>
std::string error_of(Action action) {
  try {
    action();
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return "no error";
}

std::string gzipped(const std::string& content) {
  const Scratch scratch;
  gzFile file = gzopen((scratch / "z").c_str(), "wb");
  gzwrite(file, content.data(), static_cast<unsigned>(content.size()));
  gzclose(file);
  return read_file(scratch / "z");
}

TEST(ExampleText, ReadsTheSameHoweverItWasSaved) {
  const Scratch scratch;
  for (const std::string& saved : {"a\xc3\xa9\nb\n"s, "a\xc3\xa9\r\nb\r\n"s, "a\xc3\xa9\rb"s,
                                   "\xef\xbb\xbf"
                                   "a\xc3\xa9\nb\n"s,
                                   "\xff\xfe"
                                   "a\0\xe9\0\r\0\n\0b\0"s,
                                   "\xfe\xff\0a\0\xe9\0\n\0b"s}) {
    EXPECT_EQ(read_text({scratch.write("t.txt", saved)}), "a\xc3\xa9\nb\n");
  }
}

TEST(ExampleText, WalksFoldersInOrderAndSkipsWhatIsNotText) {
  const Scratch scratch;
  scratch.write("b/two.txt", "two");
  scratch.write("a.txt", "one");
  scratch.write(".git/hidden", "no");
  const std::string binary = scratch.write("c.png", "no\0"s);
  EXPECT_EQ(read_text({scratch.path()}), "one\ntwo\n");
  EXPECT_TRUE(mentions(error_of([&] { read_text({binary}); }), {"c.png", "not a text file"}));
  EXPECT_TRUE(mentions(error_of([&] { read_text({scratch / "gone"}); }), {"gone", "no such file"}));
}

std::string labels() {
  return "\0\0\x08\x01\0\0\0\x03\x07\x08\x09"s;
}

TEST(ExampleIdx, ReadsGzippedAndPlainFilesUnderEachName) {
  for (const char* name : {"l-idx1-ubyte", "l-idx1-ubyte.gz", "l.idx1-ubyte"}) {
    for (const std::string& content : {labels(), gzipped(labels())}) {
      const Scratch scratch;
      scratch.write(name, content);
      const IdxArray array = read_idx(scratch.path(), "l", 1);
      EXPECT_EQ(array.shape, std::vector<std::int64_t>{3});
      EXPECT_EQ(array.values, (std::vector<std::uint8_t>{7, 8, 9}));
    }
  }
}

TEST(ExampleIdx, NamesWhatIsWrongWithAFile) {
  std::string wrong_checksum = gzipped(labels());
  wrong_checksum[wrong_checksum.size() - 6] ^= 1;
  const Scratch scratch;
  const auto read = [&] { read_idx(scratch.path(), "l", 1); };
  EXPECT_TRUE(mentions(error_of(read), {"l-idx1-ubyte", "is missing"}));
  for (const auto& [content, reason] : {std::pair{""s, "not an IDX file"},
                                        {"<html>"s, "not an IDX file"},
                                        {labels().substr(0, 6), "cut short"},
                                        {labels().substr(0, 10), "cut short"},
                                        {labels() + 'x', "more values"},
                                        {"\0\0\x08\x01\xff\xff\xff\xff"s, "limit of 1 GiB"},
                                        {wrong_checksum, "damaged"}}) {
    scratch.write("l-idx1-ubyte", content);
    EXPECT_TRUE(mentions(error_of(read), {"l-idx1-ubyte", reason}));
  }
}

}  // namespace
}  // namespace halay::test
