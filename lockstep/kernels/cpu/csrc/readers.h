// Readers of one strip of floating-point weights, plain or packed.
//
// A reader calls `use(column, vector, weights)` with all of an octet as float32, a vector's columns in order.
// Prefetching past the strip's end goes on in the next strip.
#pragma once

#include "packing.h"
#include "tile.h"

namespace lockstep {

template <class Number>
class PlainReader {
 public:
  PlainReader(const Matrix& matrix, int64_t strip)
      : planes_(dense_planes<Number>(matrix)), start_(planes_.panel(strip)) {}

  static constexpr int kOctetBytes = kOctet / kPlanes * kStrip * sizeof(Number);  // This is for one plane.

  LOCKSTEP_INLINE void prefetch_octet(int64_t octet) const {
    LOCKSTEP_UNROLL
    for (int plane = 0; plane < kPlanes; ++plane)
      prefetch<kOctetBytes>(start_ + planes_.offset(0, plane), octet * kOctetBytes);
  }

  template <class Use>
  LOCKSTEP_INLINE void widen_octet(int64_t octet, const Use& use) const {
    LOCKSTEP_UNROLL
    for (int half = 0; half < kOctet / kPlanes; ++half) {
      LOCKSTEP_UNROLL
      for (int vector = 0; vector < kStripVectors; ++vector) {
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

class PackedReader {
 public:
  explicit PackedReader(const PackedStrip& strip) : strip_(strip), highs_(load_table(strip.codebook.highs)) {}

  static constexpr int kOctetBytes = sizeof(Quad);

  LOCKSTEP_INLINE void prefetch_octet(int64_t octet) const {
    LOCKSTEP_UNROLL
    for (const Quad* quads : {strip_.lows[0], strip_.lows[1], strip_.codes})
      prefetch<kOctetBytes>(quads, octet * kOctetBytes);
  }

  template <class Use>
  LOCKSTEP_INLINE void widen_octet(int64_t octet, const Use& use) const {
    const uint8_t* codes = strip_.codes[octet].bytes;
    LOCKSTEP_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint8_t* lows = strip_.lows[half][octet].bytes;
      LOCKSTEP_UNROLL
      for (int vector = 0; vector < kStripVectors; ++vector) {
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
  PackedStrip strip_;
  Words highs_;
};

}  // namespace lockstep
