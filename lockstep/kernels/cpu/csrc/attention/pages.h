// Where a head's keys and values lie in the cache.
//
// A page is a matrix of `Number`s with a row for each term of a product, and a column for each of its sums:
//
//                 keys                              values
//     floats      [width channels, 16 tokens]       [16 tokens, width channels]
//     int8        [width / 2 pairs, 16 tokens]      [8 pairs, width channels]         and then 16 float32 scales
#pragma once

#include "../kernels.h"
#include "../scratch.h"
#include "integers.h"

namespace lockstep {

template <class Number>
class Pages {
 public:
  static constexpr bool kIsInt8 = std::is_same_v<Number, BytePair>;
  static constexpr int kPacked = kIsInt8 ? 2 : 1;  // So many channels of a key, or tokens of a value, are one term.

  explicit Pages(const Attention& op) : width(divide_up(op.size, kPage) * kPage), op_(op) {}

  const int64_t width;  // A head takes this many channels.

  int64_t numbers() const { return kPage / kPacked * width; }
  int64_t bytes() const { return numbers() * sizeof(Number) + kIsInt8 * kPage * sizeof(float); }

  // One head's part of page `number` of the sequence whose page table is `table`.
  Number* keys(int64_t table, int64_t number, int64_t head) const { return at(op_.keys, table, number, head); }
  Number* values(int64_t table, int64_t number, int64_t head) const { return at(op_.values, table, number, head); }

  float* scales(const Number* page) const { return reinterpret_cast<float*>(const_cast<Number*>(page) + numbers()); }

  // `key` and `value` are padded with zeros to the width.
  void write_token(const Place& place, int64_t head, const float* key, const float* value) const {
    const int64_t number = place.index / kPage, offset = place.index % kPage;
    write_token(keys(place.table, number, head), values(place.table, number, head), offset, key, value);
  }

 private:
  Number* at(void* cache, int64_t table, int64_t number, int64_t head) const {
    const int64_t page = op_.tables[table * op_.table_width + number];
    return reinterpret_cast<Number*>(static_cast<char*>(cache) + (head * op_.pages + page) * bytes());
  }

  void write_token(Number* keys, Number* values, int offset, const float* key, const float* value) const
    requires(!kIsInt8)
  {
    for (int64_t i = 0; i < op_.size; i += kLanes) {
      Number narrow[kLanes];
      store(narrow, load(key + i));
      // A key that overflows becomes NaN. Infinity could score -inf or be capped, and go unreported.
      const Floats rounded = load(narrow);
      store(narrow, abs(rounded) < kInfinity ? rounded : splat(std::numeric_limits<float>::quiet_NaN()));
      for (int lane = 0; lane < kLanes; ++lane) keys[(i + lane) * kPage + offset] = narrow[lane];
      store(values + offset * width + i, load(value + i));
    }
  }

  void write_token(Number* keys, Number* values, int offset, const float* key, const float* value) const
    requires kIsInt8
  {
    thread_local Scratch<int8_t> room;
    int8_t* levels = room.reserve(width);
    const float key_scale = round_to_levels(key, width, INT8_MAX, levels);
    for (int64_t i = 0; i < width / 2; ++i) keys[i * kPage + offset] = read<BytePair>(levels + 2 * i);
    const float value_scale = round_to_levels(value, width, INT8_MAX, levels);
    for (int64_t i = 0; i < width; ++i) values[offset / 2 * width + i].levels[offset % 2] = levels[i];
    // Integers cannot carry a NaN. So the key's scale carries that of either, into the score.
    write(scales(keys) + offset, std::isnan(value_scale) ? value_scale : key_scale);
    write(scales(values) + offset, value_scale);
  }

  const Attention& op_;
};

}  // namespace lockstep
