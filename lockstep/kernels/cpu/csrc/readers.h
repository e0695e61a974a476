// Readers of floating-point weights, plain or packed. Each serves the `Outputs` of a strip from `first` on.
//
// A reader calls `use(column, vector, weights)` with all of an octet as float32, a vector's columns in order.
// Prefetching past the strip's end goes on in the next strip.
#pragma once

#include "packing.h"
#include "tile.h"

namespace lockstep {

template <class Number, int Outputs>
class PlainReader {
 public:
  PlainReader(const Matrix& matrix, int64_t strip, int first)
      : planes_(dense_planes<Number>(matrix)), start_(planes_.panel(strip) + first) {}

  static constexpr int kVectors = Outputs / kLanes;
  static constexpr int kOctetBytes = kOctet / kPlanes * kStrip * sizeof(Number);  // This is for one plane.

  LOCKSTEP_INLINE void prefetch_octet(int64_t octet) const {
    LOCKSTEP_UNROLL
    for (int plane = 0; plane < kPlanes; ++plane)
      prefetch<kOctetBytes - (kStrip - Outputs) * sizeof(Number)>(start_ + planes_.offset(0, plane),
                                                                  octet * kOctetBytes);
  }

  template <class Use>
  LOCKSTEP_INLINE void widen_octet(int64_t octet, const Use& use) const {
    LOCKSTEP_UNROLL
    for (int half = 0; half < kOctet / kPlanes; ++half) {
      LOCKSTEP_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        LOCKSTEP_UNROLL
        for (int plane = 0; plane < kPlanes; ++plane) {
          const Number* line = start_ + planes_.offset(octet * (kOctet / kPlanes) + half, plane);
          use(kPlanes * half + plane, vector, in_register(load(line + vector * kLanes)));
        }
      }
    }
  }

 private:
  Planes<Number, kStrip> planes_;
  const Number* start_;
};

template <int Outputs = kStrip>
class PackedReader {
 public:
  explicit PackedReader(const PackedStrip& strip, int first = 0)
      : lows_{strip.lows[0]->from(first), strip.lows[1]->from(first)},
        codes_(strip.codes->from(first)),
        highs_(load_table(strip.codebook.highs)) {}

  static constexpr int kVectors = Outputs / kLanes;
  static constexpr int kOctetBytes = sizeof(Quad);

  LOCKSTEP_INLINE void prefetch_octet(int64_t octet) const {
    LOCKSTEP_UNROLL
    for (const uint8_t* plane : {lows_[0], lows_[1], codes_}) prefetch<4 * Outputs>(plane, octet * kOctetBytes);
  }

  template <class Use>
  LOCKSTEP_INLINE void widen_octet(int64_t octet, const Use& use) const {
    const uint8_t* codes = codes_ + octet * kOctetBytes;
    LOCKSTEP_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint8_t* lows = lows_[half] + octet * kOctetBytes;
      LOCKSTEP_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        const Words high = look_up_bytes(highs_, read<Words>(codes + vector * sizeof(Words)) >> 4 * half & 0x0F0F0F0F);
        const Words low = read<Words>(lows + vector * sizeof(Words));
        LOCKSTEP_UNROLL
        for (int column = 0; column < 4; ++column) {
          const Words pair = zip_bytes(low, high, column / 2);
          use(4 * half + column, vector, Floats(column % 2 ? pair & 0xFFFF0000 : pair << 16));
        }
      }
    }
  }

 private:
  const uint8_t *lows_[2], *codes_;
  Words highs_;
};

}  // namespace lockstep
