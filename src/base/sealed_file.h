#pragma once

// Declares a file format with a checksum, so that a truncated or damaged file is detected. A file
// holds, in order: the payload, the header, the header's length (8 bytes), the format version (4),
// the CRC-32 of all before it (4), and "autotrnr". Numbers are little-endian.

#include <cstdint>
#include <filesystem>
#include <stdexcept>
#include <string>

#pragma GCC visibility push(default)
namespace autotrainer {

class DamagedFile : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Seal {
  std::uint32_t version = 0;
  std::string header = {};
  std::uint64_t payload_bytes = 0;
};

/// Appends the header and the trailer to a file that holds the payload.
void seal(const std::filesystem::path& path, std::uint32_t version, const std::string& header);

/// Verifies the whole file's checksum and returns its version, header and payload size. Throws
/// DamagedFile with a phrase such as "is empty".
Seal unseal(const std::filesystem::path& path);

/// Returns the CRC-32 of the whole file. Throws DamagedFile if it cannot be read.
std::uint32_t checksum_of(const std::filesystem::path& path);

}  // namespace autotrainer
#pragma GCC visibility pop
