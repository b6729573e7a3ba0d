// Finds the elements of a result that a function has not written.
//
// Before the call, the result is filled with a mark: a random word that is made of unusual NaNs if
// the type is a floating one. A component that still holds its part of the mark has survived. That
// can be chance, above all in a narrow integer type, so a survivor is only a suspect.
#pragma once

#include "jaxcb/handler/spans.h"

namespace jaxcb {

inline uint64_t next_mark(uint64_t mark) {
  mark = mark * 6364136223846793005u + 1442695040888963407u;
  return mark ^ (mark >> 29);
}

/// One mark in one result. `device` is null for host memory.
class Mark {
 public:
  Mark(const PlannedPort& port, uint64_t random)
      : word(random | port.invalid_bits), high_bits_(kHighBits[port.component_size]) {}

  void write(const Extent& result, const Memory* device) const {
    if (device) return upload(result, *device);
    for_each_span(result, [&](size_t at, size_t size) { fill(result.data + at, size); });
  }

  void fill(char* data, size_t size) const {
    const uint64_t copy = word;  // A store through `data` might change a member.
    size_t whole = size - size % kWord;
    for (size_t at = 0; at < whole; at += kWord) std::memcpy(data + at, &copy, kWord);
    if (whole < size) std::memcpy(data + whole, &copy, size - whole);
  }

  bool survives(const Extent& result, const Memory* device) const {
    uint64_t any = 0;
    for_each_word(result, device, ~word, [&](size_t, uint64_t found) { any |= survivors(found); });
    return any != 0;
  }

  /// The highest bit of each component in which `found` equals the mark.
  uint64_t survivors(uint64_t found) const { return zero_components(found ^ word); }

  uint64_t zero_components(uint64_t bits) const {
    return ~(((bits & ~high_bits_) + ~high_bits_) | bits) & high_bits_;
  }

  const uint64_t word;

 private:
  /// By the size of a component.
  static constexpr uint64_t kHighBits[] = {
      0, 0x8080808080808080, 0x8000800080008000, 0, 0x8000000080000000, 0, 0, 0, uint64_t{1} << 63};

  void upload(const Extent& result, const Memory& device) const;

  const uint64_t high_bits_;
};

/// The components of a result in which every mark so far has survived.
class Suspects {
 public:
  explicit Suspects(const PlannedPort& port) : port_(port) {}

  /// Clears those that the latest call has written, and returns whether any is left.
  bool narrow(const Extent& result, const Memory* device, const Mark& mark);

  /// Whether a function that writes everything could not have left them, to all intents.
  bool is_beyond_chance() const;

  bool is_everything() const { return is_everything_; }
  /// The index of the first, among the result's elements in memory order.
  int64_t first() const { return static_cast<int64_t>(first_offset_ / port_.itemsize); }

 private:
  const PlannedPort& port_;
  std::vector<uint8_t> by_word_;  ///< A bit for the last byte of each suspect.
  size_t marks_ = 0;
  size_t first_offset_ = 0;
  bool has_whole_word_ = false;
  bool is_everything_ = false;
  bool writes_invalid_values_ = false;
};

}  // namespace jaxcb
