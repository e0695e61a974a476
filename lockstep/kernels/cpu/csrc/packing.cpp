#include "packing.h"

#include <array>
#include <functional>
#include <iterator>
#include <numeric>
#include <vector>

#include "readers.h"
#include "team.h"

namespace lockstep {
namespace {

// The same addresses serve for reading and for packing.
template <class Value>
Value* writable(const Value* address) { return const_cast<Value*>(address); }

// Code 0 is always the high byte 0, so that an outlier's place can hold 0.
Codebook choose_codes(std::span<const BFloat> weights) {
  // Neighbours often have the same byte, and would wait for each other's increments in a single table.
  constexpr int kTables = 4;
  uint32_t tables[kTables][256] = {};
  for (size_t i = 0; i < weights.size(); i += kTables) {
    LOCKSTEP_UNROLL
    for (int table = 0; table < kTables; ++table) ++tables[table][weights[i + table].bits >> 8];
  }
  std::array<int64_t, 256> counts{};
  for (const auto& table : tables) std::ranges::transform(counts, table, counts.begin(), std::plus{});
  std::array<uint8_t, 256> bytes;
  std::iota(bytes.begin(), bytes.end(), 0);
  std::stable_sort(bytes.begin() + 1, bytes.end(), [&](uint8_t a, uint8_t b) { return counts[a] > counts[b]; });
  Codebook codebook{};
  std::copy_n(bytes.begin(), std::size(codebook.highs), codebook.highs);
  return codebook;
}

// Parts four columns of a strip, from `first` on, into their low and their high bytes.
void split_bytes(const Planes<BFloat, kStrip>& planes, int64_t strip, int64_t first, Quad& lows, Quad& highs) {
  static constexpr std::array<uint8_t, 16> kOrder = [] {
    std::array<uint8_t, 16> order;
    for (int i = 0; i < 16; ++i) order[Quad::place(i / 4, i % 4)] = i;
    return order;
  }();
  for (int output = 0; output < kStrip; output += kLanes) {
    Words low{}, high{};
    LOCKSTEP_UNROLL
    for (int column = 0; column < 4; ++column) {
      const Words bits = load_shorts(planes.panel(strip) + planes.offset(first / kPlanes, column) + output);
      low |= (bits & 255) << 8 * column;
      high |= bits >> 8 << 8 * column;
    }
    write(lows.bytes + 4 * output, look_up_bytes(low, load_table(kOrder.data())));
    write(highs.bytes + 4 * output, look_up_bytes(high, load_table(kOrder.data())));
  }
}

// Puts the codes of `highs` into the low or high nibbles of `codes`. Returns whether a byte had none.
bool encode(const Quad& highs, const Codebook& codebook, int half, Quad& codes) {
  Words missing{};
  for (size_t at = 0; at < sizeof(Quad); at += sizeof(Bytes)) {
    const Bytes high = read<Bytes>(highs.bytes + at);
    Bytes code{};
    LOCKSTEP_UNROLL
    for (uint8_t candidate = 1; candidate < 16; ++candidate)
      code |= Bytes(high == codebook.highs[candidate]) & candidate;
    missing |= Words((code == 0) & (high != 0));
    write(codes.bytes + at, read<Words>(codes.bytes + at) | Words(code) << 4 * half);
  }
  return lanes_at_least(to_floats(-(missing != 0)), splat(1));
}

void pack_strip(const Matrix& matrix, int64_t strip) {
  const auto planes = dense_planes<BFloat>(matrix);
  // One plane, which is every fourth column, is enough to find the common high bytes.
  Codebook codebook = choose_codes({planes.panel(strip), planes.panel(strip + 1)});
  const int64_t octets = matrix.columns / kOctet;
  std::vector<Quad> lows[] = {std::vector<Quad>(octets), std::vector<Quad>(octets)}, codes(octets);
  std::vector<Outlier> outliers;
  for (uint32_t first = 0; first < matrix.columns; first += 4) {
    const int half = first / 4 % 2;
    Quad highs, &low = lows[half][first / kOctet], &nibbles = codes[first / kOctet];
    split_bytes(planes, strip, first, low, highs);
    if (!encode(highs, codebook, half, nibbles)) continue;
    for (uint32_t column = 0; column < 4; ++column)
      for (uint16_t output = 0; output < kStrip; ++output) {
        const int place = Quad::place(output, column);
        if ((nibbles.bytes[place] >> 4 * half & 15) || !highs.bytes[place]) continue;
        outliers.push_back({first + column, output, *planes.at(strip * kStrip + output, first + column)});
        low.bytes[place] = 0;
      }
  }
  if (std::ssize(outliers) > most_outliers(matrix.columns)) return;
  codebook.outliers = outliers.size();
  codebook.is_used = true;
  *writable(matrix.codebooks + strip) = codebook;
  const PackedStrip packed(matrix, strip);
  for (int half = 0; half < 2; ++half) std::ranges::copy(lows[half], writable(packed.lows[half]));
  std::ranges::copy(codes, writable(packed.codes));
  std::ranges::copy(outliers, writable(packed.outliers.data()));
}

void unpack_strip(const Matrix& matrix, int64_t strip) {
  std::vector<BFloat> weights(matrix.columns * kStrip);
  const PackedStrip packed(matrix, strip);
  const PackedReader reader(packed);
  for (int64_t octet = 0; octet < matrix.columns / kOctet; ++octet)
    reader.widen_octet(octet, [&](int column, int vector, Floats wide) {
      write(&weights[(octet * kOctet + column) * kStrip + vector * kLanes],
            __builtin_convertvector(Words(wide) >> 16, Shorts));
    });
  for (const Outlier& outlier : packed.outliers)
    if (outlier.is_inside(matrix.columns)) weights[int64_t(outlier.column) * kStrip + outlier.output] = outlier.value;
  const auto planes = dense_planes<BFloat>(matrix);
  for (int64_t column = 0; column < matrix.columns; ++column)
    std::copy_n(&weights[column * kStrip], kStrip, writable(planes.at(strip * kStrip, column)));
  *writable(matrix.codebooks + strip) = {};
}

}  // namespace

void PackedStrip::unpack_output(int output, BFloat* weights) const {
  for (int64_t octet = 0; octet < columns / kOctet; ++octet) {
    LOCKSTEP_UNROLL
    for (int column = 0; column < kOctet; ++column) {
      const int half = column / 4, place = Quad::place(output, column % 4);
      const int high = codebook.highs[codes[octet].bytes[place] >> 4 * half & 15];
      weights[octet * kOctet + column].bits = high << 8 | lows[half][octet].bytes[place];
    }
  }
  for (const Outlier& outlier : outliers)
    if (outlier.output == output && outlier.is_inside(columns)) weights[outlier.column] = outlier.value;
}

void pack(const Matrix& matrix) {
  parallel_for(divide_up(matrix.rows, kStrip), [&](int64_t strip) {
    if (!is_packed(matrix, strip)) pack_strip(matrix, strip);
  });
}

void unpack(const Matrix& matrix) {
  parallel_for(divide_up(matrix.rows, kStrip), [&](int64_t strip) {
    if (is_packed(matrix, strip)) unpack_strip(matrix, strip);
  });
}

int64_t spare_bytes(const Matrix& matrix) {
  const int64_t in_plane = dense_planes<BFloat>(matrix).panel_bytes();
  int64_t bytes = 0;
  for (int64_t strip = 0; strip < divide_up(matrix.rows, kStrip); ++strip)
    if (is_packed(matrix, strip)) bytes += in_plane - PackedStrip(matrix, strip).outliers.size_bytes();
  return bytes;
}

}  // namespace lockstep
