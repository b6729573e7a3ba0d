// Converts one number between a buffer's type and that of a C function. Both are little-endian.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <string>

namespace jaxcb {

struct Number {
  /// From NumPy's kind and size, such as "f8".
  explicit Number(const std::string& code)
      : kind(code.at(0)), size(static_cast<uint8_t>(code.at(1) - '0')) {}

  bool is_float() const { return kind == 'f'; }

  char kind;
  uint8_t size;
};

template <class T>
T load(const void* data) {
  T value;
  std::memcpy(&value, data, sizeof(T));
  return value;
}

template <class T>
uint64_t as_word(T value) {
  uint64_t word = 0;
  std::memcpy(&word, &value, sizeof(T));
  return word;
}

/// Keeps the bytes that an integer type has, and extends its sign.
inline uint64_t extended(uint64_t word, Number type) {
  int unused = 64 - 8 * type.size;
  if (type.kind != 'i') return word << unused >> unused;
  return static_cast<uint64_t>(static_cast<int64_t>(word << unused) >> unused);
}

/// Nothing if an integer does not fit. A float is never converted to an integer.
inline std::optional<uint64_t> convert(const void* data, Number from, Number to) {
  auto as_float = [&](auto value) {
    return to.size == 4 ? as_word(static_cast<float>(value)) : as_word(static_cast<double>(value));
  };
  if (from.is_float()) return as_float(from.size == 4 ? load<float>(data) : load<double>(data));
  uint64_t word = 0;
  std::memcpy(&word, data, from.size);
  word = extended(word, from);
  if (to.is_float())
    return from.kind == 'i' ? as_float(static_cast<int64_t>(word)) : as_float(word);
  if (to.kind == 'b') return word != 0;
  bool changes_sign = word >> 63 && (from.kind == 'i') != (to.kind == 'i');
  if (changes_sign || extended(word, to) != word) return std::nullopt;
  return word;
}

}  // namespace jaxcb
