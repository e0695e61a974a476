// What a token brings to the first layer: its embedding and its rotation.

#include <cmath>
#include <vector>

#include "packing.h"

namespace lockstep {
namespace {

template <class Number>
float number_at(const void* data, int64_t index) {
  return load(static_cast<const Number*>(data) + index / kLanes * kLanes)[index % kLanes];
}

float value_at(const Matrix& matrix, int64_t row, int64_t column) {
  const int64_t dense = (row / kStrip * matrix.columns + column) * kStrip + row % kStrip;
  if (matrix.format == Format::kFloat) return number_at<float>(matrix.data, dense);
  if (matrix.format == Format::kBFloat) return number_at<BFloat>(matrix.data, dense);
  if (matrix.format == Format::kHalf) return number_at<Half>(matrix.data, dense);
  const int64_t panel = row / kPanel, lane = row % kPanel;
  const int bits = matrix.format == Format::kInt8 ? 8 : 4;
  const int64_t group = panel * divide_up(matrix.columns, kGroup) + column / kGroup;
  const uint32_t codes =
      static_cast<const uint32_t*>(matrix.data)[(group * bits + (column / 4 & (bits - 1))) * kPanel + lane];
  const int shift = column % 4 * 8 + (bits == 4 && column % kGroup >= kGroup / 2 ? 4 : 0);
  const int level = int(codes >> shift & ((1 << bits) - 1)) - (1 << (bits - 1));
  return level * number_at<Half>(matrix.scales, group * kPanel + lane);
}

}  // namespace

void embed(const Matrix& matrix, int64_t row, float scale, const float* residual, float* out) {
  std::vector<BFloat> unpacked(is_packed(matrix, row / kStrip) ? matrix.columns : 0);
  if (!unpacked.empty()) PackedStrip(matrix, row / kStrip).unpack_output(row % kStrip, unpacked.data(), 1);
  for (int64_t column = 0; column < matrix.columns; ++column) {
    const float value = (unpacked.empty() ? value_at(matrix, row, column) : widen(unpacked[column])) * scale;
    out[column] = residual ? residual[column] + value : value;
  }
}

void rotation(int64_t position, const float* frequencies, int64_t count, float scale, float* out) {
  for (int64_t i = 0; i < count; ++i) {
    const float angle = float(position) * frequencies[i];
    out[i] = std::cos(angle) * scale;
    out[count + i] = std::sin(angle) * scale;
  }
}

}  // namespace lockstep
