#include "jaxcb/handler/marks.h"

#include <utility>

namespace jaxcb {
namespace {

/// Packs the highest bit of each byte.
uint8_t by_byte(uint64_t high_bits) {
  return static_cast<uint8_t>(((high_bits >> 7) * 0x0102040810204080) >> 56);
}

}  // namespace

void Mark::upload(const Extent& result, const Memory& device) const {
  std::vector<char> block(std::min(result.bytes, kDeviceBlock));
  fill(block.data(), block.size());
  for (size_t at = 0; at < result.bytes; at += kDeviceBlock) {
    device.upload(result.data + at, block.data(), std::min(kDeviceBlock, result.bytes - at));
  }
  device.synchronize();
}

bool Suspects::narrow(const Extent& result, const Memory* device, const Mark& mark) {
  const uint8_t whole_word = by_byte(mark.zero_components(0));
  bool is_any_left = false;
  size_t index = 0;
  has_whole_word_ = false;
  is_everything_ = true;
  for_each_word(result, device, ~mark.word, [&](size_t offset, uint64_t found) {
    size_t size = std::min(kWord, result.bytes - offset);
    auto present = static_cast<uint8_t>(whole_word & ((1u << size) - 1));
    uint8_t survivors = by_byte(mark.survivors(found));
    uint8_t invalid = by_byte(mark.zero_components(~found & port_.invalid_bits));
    writes_invalid_values_ |= (invalid & present & ~survivors) != 0;

    if (marks_ == 0) by_word_.push_back(present);
    uint8_t left = by_word_[index++] &= survivors;
    has_whole_word_ |= left == whole_word;
    is_everything_ &= left == present;
    if (left && !std::exchange(is_any_left, true)) {
      first_offset_ = offset + static_cast<size_t>(__builtin_ctz(left));
    }
  });
  ++marks_;
  return is_any_left;
}

bool Suspects::is_beyond_chance() const {
  // Even random bytes do not meet 64 bits of marks.
  if (has_whole_word_ || marks_ * port_.component_size >= kWord) return true;
  // No arithmetic gives the mark's NaNs or Booleans, but a function may copy any bits. The NaNs of
  // 16 bits are too few, and CUDA's own is among them.
  return port_.invalid_bits && port_.component_size != 2 && !writes_invalid_values_;
}

}  // namespace jaxcb
