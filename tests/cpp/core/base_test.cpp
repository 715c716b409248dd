// Tests the base layer's utilities, such as atomic file writes and the recognition of errors.

#include <fstream>

#include "base/errors.h"
#include "base/files.h"
#include "base/text.h"
#include "catch.h"
#include "support.h"

using namespace autotrainer;
namespace fs = std::filesystem;

TEST_CASE("a failed write leaves the old file whole and no temporary behind") {
  const TempFolder folder;
  const auto path = folder.path / "new" / "file";
  write_file(path, "old");
  const auto fail_halfway = [](const fs::path& temporary) {
    std::ofstream(temporary) << "half";
    throw std::runtime_error("disk full");
  };
  CHECK_THROWS_WITH(replace_file(path, fail_halfway), "disk full");
  CHECK(read_file(path) == "old");
  CHECK(std::distance(fs::directory_iterator(path.parent_path()), {}) == 1);
}

TEST_CASE("replacing a file keeps its permissions and the link that names it") {
  const TempFolder folder;
  write_file(folder.path / "real", "old");
  fs::permissions(folder.path / "real", fs::perms::owner_read | fs::perms::owner_write);
  fs::create_symlink("real", folder.path / "link");
  write_file(folder.path / "link", "new");
  CHECK(fs::is_symlink(folder.path / "link"));
  CHECK(read_file(folder.path / "real") == "new");
  CHECK(fs::status(folder.path / "real").permissions() ==
        (fs::perms::owner_read | fs::perms::owner_write));
}

TEST_CASE("messages have the prefix, and obey verbose and the log level") {
  const auto heard = [](const char* level, bool verbose) {
    const ScopedVariable variable("AUTOTRAINER_LOG_LEVEL", level);
    std::string text;
    const auto log = log_into(text, verbose);
    log.debug("d");
    log.info("{i}");
    log.warn("w");
    return text;
  };
  CHECK(heard("", true) == "[autotrainer] {i}\n[autotrainer] warning: w\n");
  CHECK(heard("DEBUG", false) == "[autotrainer] warning: w\n");
  CHECK(heard("warn", true) == "[autotrainer] warning: w\n");
  CHECK_THAT(heard("debug", true), has("[autotrainer] d\n"));
  CHECK(heard("off", true).empty());
  CHECK_THROWS_WITH(heard("loud", true), has("'loud'") && has("debug, info, warning, error, off"));
}

TEST_CASE("out-of-memory errors are told from others") {
  CHECK(is_out_of_memory("CUDA out of memory. Tried to allocate 2.00 GiB"));
  CHECK(is_out_of_memory("DefaultCPUAllocator: can't allocate memory: you tried to allocate"));
  CHECK(is_out_of_memory("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"));
  CHECK_FALSE(is_out_of_memory("CUDA error: an illegal memory access was encountered"));
}

TEST_CASE("a long line is cut between characters") {
  CHECK(first_line("\n  first \nsecond") == "first");
  CHECK(first_line(std::string(239, 'a') + "\xC3\xA9 and more") == std::string(239, 'a') + "...");
}

TEST_CASE("the digest is FNV-1a, so cache names outlive a rebuild") {
  CHECK(digest("a") == "af63dc4c8601ec8c");
}
