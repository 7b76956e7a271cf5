// XXH64 with the seed 0. It runs at about the speed of memory, where a CRC or SHA-256 would be most of a load.

#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace fastexec {

static_assert(std::endian::native == std::endian::little, "an exported file is little-endian");

inline uint64_t checksum_of(std::string_view bytes) {
  constexpr uint64_t p1 = 0x9E3779B185EBCA87, p2 = 0xC2B2AE3D27D4EB4F, p3 = 0x165667B19E3779F9;
  constexpr uint64_t p4 = 0x85EBCA77C2B2AE63, p5 = 0x27D4EB2F165667C5;
  const auto next = [&]<typename Word>(Word word) -> uint64_t {
    std::memcpy(&word, bytes.data(), sizeof word);
    bytes.remove_prefix(sizeof word);
    return word;
  };
  const auto mix = [](uint64_t sum, uint64_t word) { return std::rotl(sum + word * p2, 31) * p1; };
  const uint64_t length = bytes.size();
  uint64_t hash = p5;
  if (length >= 32) {
    uint64_t a = p1 + p2, b = p2, c = 0, d = -p1;
    while (bytes.size() >= 32) {
      a = mix(a, next(uint64_t{}));
      b = mix(b, next(uint64_t{}));
      c = mix(c, next(uint64_t{}));
      d = mix(d, next(uint64_t{}));
    }
    hash = std::rotl(a, 1) + std::rotl(b, 7) + std::rotl(c, 12) + std::rotl(d, 18);
    for (const uint64_t lane : {a, b, c, d}) hash = (hash ^ mix(0, lane)) * p1 + p4;
  }
  hash += length;
  while (bytes.size() >= 8) hash = std::rotl(hash ^ mix(0, next(uint64_t{})), 27) * p1 + p4;
  if (bytes.size() >= 4) hash = std::rotl(hash ^ next(uint32_t{}) * p1, 23) * p2 + p3;
  while (!bytes.empty()) hash = std::rotl(hash ^ next(uint8_t{}) * p5, 11) * p1;
  hash = (hash ^ hash >> 33) * p2;
  hash = (hash ^ hash >> 29) * p3;
  return hash ^ hash >> 32;
}

}  // namespace fastexec
