// Reads an exported file and checks its frame: the header, the version, the length and the checksum.
// docs/export.md describes the format. The file is copied and not mapped, so that what happens to it later is harmless.

#pragma once

#include <functional>
#include <map>

#include "checksum.h"
#include "json.h"
#include "memory.h"

namespace fastexec {

constexpr int kFormatVersion = 1;
constexpr Index kLargestHeader = 16 << 20, kLargestPrograms = 64 << 20;

// What is wrong with a file, as the rest of a sentence that starts with its name. Any other error means damage.
struct BadFile : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class File {
 public:
  // Copies so many bytes, from an offset that the size allows.
  using Read = std::function<void(char* to, Index offset, Index bytes)>;

  // All that the header can tell is checked before the rest is read.
  File(Index size, const Read& read, Index memory_limit) {
    char start[9] = {};
    if (size >= Index(sizeof start)) read(start, 0, sizeof start);
    if (start[8] != '{')
      throw BadFile(size < Index(sizeof start) ? "is cut short, or is no exported program" : kForeign);
    uint64_t header_bytes;
    std::memcpy(&header_bytes, start, sizeof header_bytes);
    require(header_bytes <= kLargestHeader, "its header is longer than the limit of 16 MB");
    const Index first = sizeof header_bytes + header_bytes;
    require_length(size, first, /*may_go_on=*/true);
    std::string header(header_bytes, ' ');
    read(header.data(), sizeof header_bytes, header_bytes);
    const JsonDocument document(header);
    require_version(document.root());
    require_length(size, add_tensors(document.root(), first), /*may_go_on=*/false);
    if (size > memory_limit) {
      throw BadFile("is too large: it has " + std::to_string(size) + " bytes, and the memory limit is " +
                    std::to_string(memory_limit));
    }
    memory_ = Memory(size);
    read(memory_.data(), 0, size);
    const std::span<char> stored = tensor("fastexec.checksum");
    const uint64_t found = checksum_of({memory_.data(), size - sizeof found});
    require(stored.size() == sizeof found && stored.data() == memory_.data() + size - sizeof found &&
                std::memcmp(stored.data(), &found, sizeof found) == 0,
            "its checksum is wrong");
  }

  std::span<char> bytes() const { return {memory_.data(), size_t(memory_.size())}; }

  std::span<char> tensor(std::string_view name) const {
    const auto found = tensors_.find(name);
    require(found != tensors_.end(), "the tensor ", name, " is missing");
    return bytes().subspan(found->second.begin, found->second.end - found->second.begin);
  }

 private:
  static constexpr const char* kForeign = "is no exported program. Make one with fastexec.export(...).save(path)";

  static void require_length(Index size, Index expected, bool may_go_on) {
    if (size == expected || (may_go_on && size > expected)) return;
    throw BadFile(std::string(size < expected ? "is cut short" : "is too long") + ": it has " + std::to_string(size) +
                  " bytes, and should have " + (may_go_on ? "over " : "") + std::to_string(expected));
  }

  static void require_version(Json header) {
    const std::optional<Json> metadata = header.find("__metadata__");
    const std::optional<Json> format = metadata ? metadata->find("format") : std::nullopt;
    if (!format || format->text() != "fastexec") throw BadFile(kForeign);
    const std::string_view text = (*metadata)["version"].text();
    Index version = 0;
    const char* const end = text.data() + text.size();
    require(std::from_chars(text.data(), end, version).ptr == end && version > 0, "its version is no number");
    if (version > kFormatVersion) {
      throw BadFile("has format version " + std::to_string(version) + ", and this fastexec reads up to version " +
                    std::to_string(kFormatVersion) + ". Upgrade fastexec");
    }
  }

  // Returns where the last one ends. Programs take a tensor as bytes, so its dtype and shape are only for other
  // readers.
  Index add_tensors(Json header, Index first) {
    const auto members = header.members();
    Index last = first;
    for (size_t at = 0; at < members.size(); at += 2) {
      if (members[at].text() == "__metadata__") continue;
      const Json offsets = members[at + 1]["data_offsets"];
      const Index begin = offsets[0].integer(), end = offsets[1].integer();
      require(0 <= begin && begin <= end && end < 1LL << 52, "a tensor has impossible offsets");
      tensors_.emplace(members[at].text(), Span{first + begin, first + end});
      last = std::max(last, first + end);
    }
    return last;
  }

  Memory memory_;
  std::map<std::string, Span, std::less<>> tensors_;
};

}  // namespace fastexec
