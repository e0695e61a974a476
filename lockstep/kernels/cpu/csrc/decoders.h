// Decoders of a panel of quantised weights. They serve its 16 outputs by the vector.
//
// `levels` gives one word of a group: in each lane, the levels of four columns, as the bytes that groups.h takes.
// `scale` and `floor` give the numbers that turn the group's levels into weights.
#pragma once

#include "groups.h"
#include "planes.h"
#include "tile.h"

namespace lockstep {

constexpr int kPanelVectors = kPanel / kLanes, kStripPanels = kStrip / kPanel;

// Reads one panel where it lies. Like its codes, its scales and steps have a line of 16 for each place in a row.
template <Format F>
class PanelDecoder {
  static constexpr Scheme kScheme = scheme_of(F);
  using Scale = std::conditional_t<kScheme.scaling == Scaling::kPowers, int8_t, Half>;

 public:
  PanelDecoder() = default;
  PanelDecoder(const Matrix& matrix, int64_t panel)
      : planes_(quantized_planes(matrix, kScheme)), codes_(planes_.panel(panel)) {
    Scheme scheme = kScheme;
    if constexpr (kScheme.has_steps()) {
      scheme.block = scheme_of(matrix.format).block;
      steps_ = matrix.steps + panel * scheme.steps(matrix.columns) * kPanel;
      block_shift_ = std::countr_zero(unsigned(scheme.block / scheme.group));
    }
    scales_ = static_cast<const Scale*>(matrix.scales) + panel * scheme.scales(matrix.columns) * kPanel;
  }

  // The `rows` of `matrix` that begin with this panel.
  Matrix as_start_of(Matrix matrix, int64_t rows) const {
    matrix.data = codes_, matrix.scales = scales_, matrix.steps = steps_, matrix.rows = rows;
    return matrix;
  }

  LOCKSTEP_INLINE Words levels(uint64_t group, int word, int vector) const {
    constexpr int kBits = kScheme.bits;
    const auto stored = [&](int i) { return read<Words>(line(group, i) + vector * kLanes); };
    if constexpr (kBits == 8) {
      return stored(word);
    } else if constexpr (kBits == 6) {
      const int first = word / 4 * 3;
      if (word % 4 < 3) return stored(first + word % 4) & 0x3F3F3F3F;
      return (stored(first) >> 6 & 0x03030303) | (stored(first + 1) >> 4 & 0x0C0C0C0C) |
             (stored(first + 2) >> 2 & 0x30303030);
    } else {
      const int first = word / 8 * kBits, own = word % 8;
      const Words low = stored(first + own % 4) >> (own / 4 * 4) & 0x0F0F0F0F;
      if constexpr (kBits == 5)
        return low | ((own < 4 ? stored(first + 4) << (4 - own) : stored(first + 4) >> (own - 4)) & 0x10101010);
      else if constexpr (kHasTable) return look_up_bytes(load_table(kTable.data()), low);
      else return low;
    }
  }

  LOCKSTEP_INLINE Floats scale(uint64_t group, int vector) const { return factor(group, 0, vector); }
  LOCKSTEP_INLINE Floats floor(uint64_t group, int vector) const { return factor(group, 1, vector); }

  // Given each word of a group in turn, it fetches the codes that lie `ahead` bytes further in each plane.
  LOCKSTEP_INLINE void prefetch_word(uint64_t group, int word, int64_t ahead) const {
    if (word * kWords % (kScheme.group / 4) < kWords) prefetch(line(group, word * kWords / (kScheme.group / 4)), ahead);
    if (word == 0) prefetch(scales_at(group, 0), 2 * kStreamAhead);
    if (word == 1 && kScheme.has_steps()) prefetch(steps_ + group * kScheme.pair() * kPanel, 2 * kStreamAhead);
  }

  LOCKSTEP_INLINE void prefetch_group(uint64_t group) const {
    LOCKSTEP_UNROLL
    for (int word = 0; word < kScheme.group / 4; ++word) prefetch_word(group, word, 0);
  }

 private:
  static constexpr int kWords = kScheme.group * kScheme.bits / kCodeRun;
  static constexpr bool kHasTable = kScheme.has_table();
  static constexpr std::array<uint8_t, 16> kTable = [] {
    std::array<uint8_t, 16> table{};
    for (int code = 0; kHasTable && code < 16; ++code) table[code] = kScheme.levels[code] + offset_of(kScheme);
    return table;
  }();

  LOCKSTEP_INLINE const uint32_t* line(uint64_t group, int word) const {
    if constexpr (kWords % kPlanes == 0)
      return codes_ + planes_.offset(group * (kWords / kPlanes) + word / kPlanes, word % kPlanes);
    const uint64_t place = group * kWords + word;
    return codes_ + planes_.offset(place / kPlanes, place % kPlanes);
  }

  LOCKSTEP_INLINE const Scale* scales_at(uint64_t group, int which) const {
    return scales_ + ((kScheme.has_steps() ? group >> block_shift_ : group) * kScheme.pair() + which) * kPanel;
  }

  LOCKSTEP_INLINE Floats factor(uint64_t group, int which, int vector) const {
    const auto* scales = scales_at(group, which) + vector * kLanes;
    if constexpr (kScheme.scaling == Scaling::kPowers)
      return max(Floats((load_bytes(scales) & 255) << 23), splat(0x1p-127f)) * 0.5f;
    else if constexpr (kScheme.has_steps())
      return load(scales) * to_floats(load_bytes(steps_ + (group * kScheme.pair() + which) * kPanel + vector * kLanes));
    else return load(scales);
  }

  Planes<uint32_t, kPanel> planes_;
  const uint32_t* codes_;
  const Scale* scales_;
  const int8_t* steps_ = nullptr;
  int block_shift_ = 0;
};

// One group of a panel, decoded.
template <class Group>
struct Decoded {
  Words levels[Group::kSize / 4][kPanelVectors];
  Floats factors[1 + Group::kFloors][kPanelVectors];
};

// Reads a panel that was decoded beforehand, which pays when many rows pass over it.
template <class Group>
struct DecodedPanel {
  const Decoded<Group>* groups;

  LOCKSTEP_INLINE Words levels(uint64_t group, int word, int vector) const {
    return groups[group].levels[word][vector];
  }

  LOCKSTEP_INLINE Floats scale(uint64_t group, int vector) const { return groups[group].factors[0][vector]; }
  LOCKSTEP_INLINE Floats floor(uint64_t group, int vector) const { return groups[group].factors[1][vector]; }
};

template <Format F>
LOCKSTEP_INLINE void decode_group(const PanelDecoder<F>& panel, int64_t group, Decoded<GroupOf<F>>& decoded) {
  for (int vector = 0; vector < kPanelVectors; ++vector) {
    Words levels[GroupOf<F>::kSize / 4];  // Storing them last lets the compiler read each stored word only once.
    LOCKSTEP_UNROLL
    for (int word = 0; word < GroupOf<F>::kSize / 4; ++word) levels[word] = panel.levels(group, word, vector);
    LOCKSTEP_UNROLL
    for (int word = 0; word < GroupOf<F>::kSize / 4; ++word) decoded.levels[word][vector] = levels[word];
    decoded.factors[0][vector] = panel.scale(group, vector);
    if constexpr (GroupOf<F>::kFloors) decoded.factors[1][vector] = panel.floor(group, vector);
  }
}

}  // namespace lockstep
