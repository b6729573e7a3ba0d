// The parts of a buffer that an audit looks at, and how it reads them on either platform.
#pragma once

#include <cstring>

#include "jaxcb/handler/frame.h"

namespace jaxcb {

constexpr size_t kWord = sizeof(uint64_t);

/// A larger buffer is never copied for a check, so that peak memory stays as it is.
constexpr size_t kLargestCopied = size_t{64} << 20;

/// One word short of a page, so that the samples do not stay in one column of a matrix.
constexpr size_t kPageStride = 4096 - kWord;

enum class Depth : uint8_t {
  kNone,
  kSamples,  ///< Both ends, and a word off the middle, which is the start of a row in many arrays.
  kPages,    ///< Both ends, and a word of each page.
  kWhole,
};

/// One batch element's part of a buffer.
struct Extent {
  char* data;
  size_t bytes;
  Depth depth;
};

/// Calls `visit(offset, size)`. Each offset is a whole number of words.
template <class Visit>
void for_each_span(const Extent& extent, Visit visit) {
  if (extent.depth == Depth::kWhole) return visit(size_t{0}, extent.bytes);
  size_t words = extent.bytes / kWord, last = (words - 1) * kWord;
  if (extent.depth == Depth::kPages) {
    for (size_t at = 0; at < last; at += kPageStride) visit(at, kWord);
  } else {
    visit(size_t{0}, kWord);
    visit(words * 7 / 13 * kWord, kWord);
  }
  visit(last, extent.bytes - last);
}

/// A device's buffer is gone through in blocks, since each transfer costs as much as a block.
constexpr size_t kDeviceBlock = size_t{1} << 20;

/// Calls `visit(offset, word)`. A last word that is short is filled up from `padding`.
template <class Visit>
void for_each_word(const Extent& extent, const Memory* device, uint64_t padding, Visit visit) {
  auto read = [&](const char* data, size_t offset, size_t size) {
    size_t whole = size - size % kWord;
    for (size_t at = 0; at < whole; at += kWord) {
      uint64_t word;
      std::memcpy(&word, data + at, kWord);
      visit(offset + at, word);
    }
    if (whole == size) return;
    uint64_t word = padding;
    std::memcpy(&word, data + whole, size - whole);
    visit(offset + whole, word);
  };
  if (!device) {
    return for_each_span(extent, [&](size_t at, size_t size) { read(extent.data + at, at, size); });
  }
  std::vector<char> block(std::min(extent.bytes, kDeviceBlock));
  for (size_t at = 0; at < extent.bytes; at += kDeviceBlock) {
    size_t size = std::min(kDeviceBlock, extent.bytes - at);
    device->copy(block.data(), extent.data + at, size);
    read(block.data(), at, size);
  }
}

/// Changes if any one word does, and otherwise stays the same only by a freak.
inline uint64_t checksum(const Extent& extent, const Memory* device) {
  uint64_t sum = 0;
  for_each_word(extent, device, 0, [&](size_t offset, uint64_t word) {
    uint64_t mixed = (word ^ (word >> 32) ^ (offset << 20)) * 0x9E3779B97F4A7C15u;
    sum += mixed ^ (mixed >> 29);
  });
  return sum;
}

}  // namespace jaxcb
