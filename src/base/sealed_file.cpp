// Writes and verifies the checksummed trailer that shows whether a stored file is whole.

#include "base/sealed_file.h"

#include <zlib.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <fstream>
#include <vector>

namespace autotrainer {
namespace {

namespace fs = std::filesystem;

constexpr std::array kMagic = {'a', 'u', 't', 'o', 't', 'r', 'n', 'r'};

struct Trailer {
  std::uint64_t header_bytes = 0;
  std::uint32_t version = 0;
  std::uint32_t checksum = 0;
  std::array<char, kMagic.size()> magic = kMagic;
};
static_assert(sizeof(Trailer) == 24 && std::endian::native == std::endian::little);

constexpr std::size_t kChecked = offsetof(Trailer, checksum);

std::uint32_t extended(std::uint32_t checksum, const void* bytes, std::size_t count) {
  return ::crc32_z(checksum, static_cast<const Bytef*>(bytes), count);
}

std::uint64_t size_of(const fs::path& path) {
  std::error_code error;
  const auto size = fs::file_size(path, error);
  if (error) {
    throw DamagedFile("cannot be read (" + error.message() + ")");
  }
  return size;
}

void read(std::ifstream& file, std::uint64_t offset, void* into, std::uint64_t count) {
  file.seekg(static_cast<std::streamoff>(offset));
  if (!file.read(static_cast<char*>(into), static_cast<std::streamsize>(count))) {
    throw DamagedFile("cannot be read");
  }
}

std::uint32_t checksum_of_first(const fs::path& path, std::uint64_t bytes) {
  std::ifstream file(path, std::ios::binary);
  std::vector<char> block(std::min<std::uint64_t>(bytes, 1 << 20));
  std::uint32_t checksum = 0;
  for (std::uint64_t done = 0; done < bytes; done += block.size()) {
    block.resize(std::min<std::uint64_t>(block.size(), bytes - done));
    read(file, done, block.data(), block.size());
    checksum = extended(checksum, block.data(), block.size());
  }
  return checksum;
}

}  // namespace

std::uint32_t checksum_of(const fs::path& path) { return checksum_of_first(path, size_of(path)); }

void seal(const fs::path& path, std::uint32_t version, const std::string& header) {
  Trailer trailer{.header_bytes = header.size(), .version = version};
  const auto so_far =
      extended(checksum_of_first(path, fs::file_size(path)), header.data(), header.size());
  trailer.checksum = extended(so_far, &trailer, kChecked);
  std::ofstream file(path, std::ios::binary | std::ios::app);
  file << header;
  file.write(reinterpret_cast<const char*>(&trailer), sizeof trailer);
  file.close();
  if (!file) {
    throw fs::filesystem_error("cannot write", path, {errno, std::generic_category()});
  }
}

Seal unseal(const fs::path& path) {
  const auto size = size_of(path);
  std::ifstream file(path, std::ios::binary);
  Trailer trailer{.magic = {}};
  if (size >= sizeof trailer) {
    read(file, size - sizeof trailer, &trailer, sizeof trailer);
  }
  if (trailer.magic != kMagic) {
    throw DamagedFile(size == 0 ? "is empty" : "is truncated, or is another kind of file");
  }
  const auto body = size - sizeof trailer;
  if (trailer.header_bytes > body || checksum_of_first(path, body + kChecked) != trailer.checksum) {
    throw DamagedFile("fails its checksum");
  }
  Seal found{.version = trailer.version,
             .header = std::string(trailer.header_bytes, '\0'),
             .payload_bytes = body - trailer.header_bytes};
  read(file, found.payload_bytes, found.header.data(), found.header.size());
  return found;
}

}  // namespace autotrainer
