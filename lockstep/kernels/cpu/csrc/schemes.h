// The number formats of weights. formats/quantized.py describes the quantised ones, and formats/codes.py their codes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>

namespace lockstep {

constexpr int64_t divide_up(int64_t size, int64_t part) { return (size + part - 1) / part; }

constexpr int kCodeRun = 32;   // A quantised row is padded to a multiple of this many columns,
constexpr int kRotation = 64;  // or of this many if it is rotated.

enum class Format {
  kFloat, kBFloat, kHalf,
  kInt8, kInt8Fine, kInt6, kInt4,
  kQ8, kQ5, kQ4, kIq4, kMxfp4,
  kQ4K, kQ5K, kQ6K, kIq4Xs,
  kQ4KSplit, kQ5KSplit, kQ6KSplit, kIq4XsSplit,
};

enum class Scaling { kPlain, kSteps, kFloors, kPowers };

struct Scheme {
  int bits;
  int least, most;       // The range of the levels.
  const int8_t* levels;  // The 16 levels of a table. If this is null, they count up from `least`.
  int group = 32, block = 32;
  Scaling scaling = Scaling::kPlain;
  bool rotated = false;

  constexpr int unit() const { return rotated ? kRotation : kCodeRun; }
  constexpr int64_t padded(int64_t columns) const { return divide_up(columns, unit()) * unit(); }

  constexpr bool has_table() const { return most - least + 1 != 1 << bits; }
  constexpr bool has_steps() const { return scaling == Scaling::kSteps || scaling == Scaling::kFloors; }
  constexpr int pair() const { return scaling == Scaling::kFloors ? 2 : 1; }

  // A row with so many columns has this many of each.
  constexpr int64_t words(int64_t columns) const { return padded(columns) / kCodeRun * bits; }
  constexpr int64_t groups(int64_t columns) const { return padded(columns) / group; }
  constexpr int64_t scales(int64_t columns) const { return divide_up(padded(columns), block) * pair(); }
  constexpr int64_t steps(int64_t columns) const { return groups(columns) * pair(); }
};

constexpr int8_t kNormalLevels[] = {-32, -25, -20, -16, -12, -9, -6, -3, 0, 3, 6, 9, 12, 16, 21, 27};
constexpr int8_t kIq4Levels[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
constexpr int8_t kFp4Levels[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// They are in the order of `Format`, from `kInt8` on.
constexpr Scheme kSchemes[] = {
    {8, -128, 127, nullptr, 64, 64, Scaling::kPlain, true},
    {8, -128, 127, nullptr, 32, 32, Scaling::kPlain, true},
    {6, -32, 31, nullptr, 64, 64, Scaling::kPlain, true},
    {4, -32, 27, kNormalLevels, 64, 64, Scaling::kPlain, true},
    {8, -128, 127, nullptr},
    {5, -16, 15, nullptr},
    {4, -8, 7, nullptr},
    {4, -127, 113, kIq4Levels},
    {4, -12, 12, kFp4Levels, 32, 32, Scaling::kPowers},
    {4, 0, 15, nullptr, 32, 256, Scaling::kFloors},
    {5, 0, 31, nullptr, 32, 256, Scaling::kFloors},
    {6, -32, 31, nullptr, 16, 256, Scaling::kSteps},
    {4, -127, 113, kIq4Levels, 32, 256, Scaling::kSteps},
    {4, 0, 15, nullptr, 32, 32, Scaling::kFloors},
    {5, 0, 31, nullptr, 32, 32, Scaling::kFloors},
    {6, -32, 31, nullptr, 16, 32, Scaling::kSteps},
    {4, -127, 113, kIq4Levels, 32, 32, Scaling::kSteps},
};
constexpr int kFormats = int(Format::kInt8) + std::size(kSchemes);
static_assert(kFormats == int(Format::kIq4XsSplit) + 1);

constexpr bool is_quantized(Format format) { return format >= Format::kInt8; }

constexpr bool can_round_to(Format format) {
  return (is_quantized(format) && format <= Format::kQ8) || format == Format::kQ4;
}

constexpr const Scheme& scheme_of(Format format) { return kSchemes[int(format) - int(Format::kInt8)]; }

// Calls `body<F>()` with a quantised format as a constant. A split format passes for its original, so whatever
// depends on the length of a block has to ask the format itself.
template <class Body>
void with_quantized(Format format, const Body& body) {
  using enum Format;
  switch (format) {
    case kInt8: return body.template operator()<kInt8>();
    case kInt8Fine: return body.template operator()<kInt8Fine>();
    case kInt6: return body.template operator()<kInt6>();
    case kInt4: return body.template operator()<kInt4>();
    case kQ8: return body.template operator()<kQ8>();
    case kQ5: return body.template operator()<kQ5>();
    case kQ4: return body.template operator()<kQ4>();
    case kIq4: return body.template operator()<kIq4>();
    case kMxfp4: return body.template operator()<kMxfp4>();
    case kQ4K: case kQ4KSplit: return body.template operator()<kQ4K>();
    case kQ5K: case kQ5KSplit: return body.template operator()<kQ5K>();
    case kQ6K: case kQ6KSplit: return body.template operator()<kQ6K>();
    case kIq4Xs: case kIq4XsSplit: return body.template operator()<kIq4Xs>();
    default: return;
  }
}

}  // namespace lockstep
