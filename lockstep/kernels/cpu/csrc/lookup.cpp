// What a token brings to the first layer: its embedding, and what follows from its position.

#include <vector>

#include "decoders.h"
#include "packing.h"
#include "rotation.h"
#include "scalars.h"

namespace lockstep {
namespace {

// Only vectors widen, so this takes the number from the vector that holds it.
template <class Number>
float widen_one(const Number* number, int64_t output) { return load(number - output % kLanes)[output % kLanes]; }

template <class Number>
float dense_value(const Matrix& matrix, int64_t row, int64_t column) {
  return widen_one(dense_planes<Number>(matrix).at(row, column), row);
}

float dense_value(const Matrix& matrix, int64_t row, int64_t column) {
  if (matrix.format == Format::kFloat) return dense_value<float>(matrix, row, column);
  if (matrix.format == Format::kBFloat) return dense_value<BFloat>(matrix, row, column);
  return dense_value<Half>(matrix, row, column);
}

template <Format F>
void read_quantized_row(const Matrix& matrix, int64_t row, float* out) {
  constexpr Scheme kScheme = scheme_of(F);
  const PanelDecoder<F> panel(matrix, row / kPanel);
  const int vector = row % kPanel / kLanes, lane = row % kLanes;
  std::vector<float> values(kScheme.padded(matrix.columns));
  for (int64_t group = 0; group < kScheme.groups(matrix.columns); ++group) {
    float scale = panel.scale(group, vector)[lane], floor = 0;
    if constexpr (kScheme.scaling == Scaling::kFloors) floor = panel.floor(group, vector)[lane];
    for (int i = 0; i < kScheme.group; ++i) {
      const int level = int(panel.levels(group, i / 4, vector)[lane] >> i % 4 * 8 & 255) - offset_of(kScheme);
      values[group * kScheme.group + i] = level * scale - floor;
    }
  }
  for (size_t i = 0; kScheme.rotated && i < values.size(); i += kRotation) rotate<true>(&values[i], &values[i]);
  std::copy_n(values.begin(), matrix.columns, out);
}

void read_row(const Matrix& matrix, int64_t row, float* out) {
  if (is_quantized(matrix.format)) {
    with_quantized(matrix.format, [&]<Format F> { read_quantized_row<F>(matrix, row, out); });
  } else if (is_packed(matrix, row / kStrip)) {
    std::vector<BFloat> unpacked(matrix.columns);
    PackedStrip(matrix, row / kStrip).unpack_output(row % kStrip, unpacked.data());
    for (const BFloat weight : unpacked) *out++ = widen(weight);
  } else {
    for (int64_t column = 0; column < matrix.columns; ++column) out[column] = dense_value(matrix, row, column);
  }
}

}  // namespace

void embed(const Matrix& matrix, int64_t row, float scale, const float* residual, float* out) {
  read_row(matrix, row, out);
  for (int64_t column = 0; column < matrix.columns; ++column)
    out[column] = residual ? residual[column] + out[column] * scale : out[column] * scale;
}

void rotation(int64_t position, const float* frequencies, int64_t count, float scale, float* out) {
  for (int64_t i = 0; i < count; ++i) {
    const Turn turn = turn_by(float(position) * frequencies[i]);
    out[i] = float(turn.cos) * scale;
    out[count + i] = float(turn.sin) * scale;
  }
}

float query_scale(int64_t position, int64_t period, float growth) {
  return 1 + growth * float(log(1.0 + std::max<int64_t>(position, 0) / period));
}

}  // namespace lockstep
