// Checks the kernels against naive loops, without PyTorch, so that it can run on any target or in an emulator.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <span>
#include <tuple>
#include <vector>

#include "fused.h"
#include "kernels.h"
#include "ops.h"
#include "team.h"

using namespace lockstep;
using std::vector;

namespace {

std::mt19937 generator(0);
int checks = 0, outliers = 0;

int pick(std::initializer_list<int> choices) { return choices.begin()[generator() % choices.size()]; }
float uniform(float reach) { return (int(generator() % 20001) - 10000) * reach / 10000; }

vector<float> uniforms(int count, float reach) {
  vector<float> values(count);
  for (float& value : values) value = uniform(reach);
  return values;
}

void expect(bool holds, const char* what) {
  ++checks;
  if (holds) return;
  std::printf("FAILED at check %d: %s\n", checks, what);
  std::exit(1);
}

void expect_near(double actual, double expected, const char* what) {
  expect(std::abs(actual - expected) <= 2e-5 * (1 + std::abs(expected)), what);
}

// To the nearest number of the format, ties to even.
double rounded(double x, Format format) {
  if (format == Format::kFloat || x == 0) return x;
  const int last_bit = format == Format::kHalf ? std::max(std::ilogb(x), -14) - 10 : std::ilogb(x) - 7;
  return std::ldexp(std::nearbyint(std::ldexp(x, -last_bit)), last_bit);
}

// Stores a number near `x` as element `index`, and returns it.
double put(vector<uint32_t>& memory, int index, float x, Format format) {
  x = rounded(x, format);
  if (format == Format::kFloat) return memory[index] = std::bit_cast<uint32_t>(x), x;
  uint32_t bits = std::bit_cast<uint32_t>(x) >> 16;
  if (format == Format::kHalf) bits = (bits & 0x8000) | std::bit_cast<uint32_t>(std::abs(x) * 0x1p-112f) >> 13;
  memory[index / 2] |= bits << index % 2 * 16;
  return x;
}

int level_of(const Scheme& scheme, int code) { return scheme.has_table() ? scheme.levels[code] : scheme.least + code; }

// Which bit of a row's bytes holds a bit of a column's code. formats/codes.py describes that.
int place_of_bit(int bits, int column, int bit) {
  const int word = column % 32 / 4;
  const auto at = [&](int stored, int shift) { return (column / 32 * bits + stored) * 32 + column % 4 * 8 + shift; };
  if (bits == 8) return at(word, bit);
  if (bits == 6) return word % 4 < 3 ? at(word / 4 * 3 + word % 4, bit) : at(word / 4 * 3 + bit / 2, 6 + bit % 2);
  return bit < 4 ? at(word % 4, word / 4 * 4 + bit) : at(4, word);
}

// What column `from` adds to column `to` in a rotation of 64 values.
double rotation_entry(int from, int to) {
  return (std::popcount(unsigned(from & to)) + (0x243F6A8885A308D3 >> from & 1)) % 2 ? -0.125 : 0.125;
}

vector<double> rotated_back(const vector<double>& values) {
  vector<double> result(values.size());
  for (size_t i = 0; i < values.size(); ++i)
    for (int to = 0; to < 64; ++to) result[i] += rotation_entry(i % 64, to) * values[i / 64 * 64 + to];
  return result;
}

// A row, padded and rotated as the format asks. A last bit can decide a level, so it adds in the kernels' order.
vector<float> prepared(const float* x, int size, const Scheme& scheme) {
  vector<float> row(x, x + size);
  row.resize(scheme.padded(size));
  if (!scheme.rotated) return row;
  for (size_t i = 0; i < row.size(); ++i) row[i] *= rotation_entry(i % 64, 0);
  for (int apart = 1; apart < 64; apart *= 2) {
    const vector<float> old = row;
    for (size_t i = 0; i < row.size(); ++i) row[i] = old[i ^ apart] + (i & apart ? -old[i] : old[i]);
  }
  return row;
}

// Whether a column is at the high extreme. Patterns 0 to 15 alternate in runs of 1 to 128, and begin either way.
bool is_high(int pattern, int column) { return (column >> pattern / 2 % 8 ^ pattern) & 1; }

class Weights {
 public:
  // Extreme weights have only the least and the greatest level, in the pattern of their row's number.
  Weights(int rows, int columns, Format format, bool extreme = false) : rows_(rows), columns_(columns), format_(format) {
    if (is_quantized(format)) fill_quantized(scheme_of(format), extreme);
    else fill_dense();
  }

  Matrix matrix(const Codebook* codebooks = nullptr) const {
    return {data_.data(), scales_.data(), codebooks, format_, rows_, columns_, rows_, steps_.empty() ? nullptr : steps_.data()};
  }

  // The weights of one output, and after them those of its padding.
  vector<double> row(int output) const {
    if (!is_quantized(format_)) return {values_.begin() + output * columns_, values_.begin() + (output + 1) * columns_};
    const Scheme& scheme = scheme_of(format_);
    vector<double> values(scheme.padded(columns_));
    for (size_t i = 0, at = output * values.size(); i < values.size(); ++i, ++at)
      values[i] = values_[at] * factors_[at / scheme.group][0] - factors_[at / scheme.group][1];
    return scheme.rotated ? rotated_back(values) : values;
  }

  // The product of `x` with each output. For a quantised format it has the bits that every target must give.
  vector<double> products(const float* x) const {
    vector<double> sums(rows_);
    if (!is_quantized(format_)) {
      for (int i = 0; i < rows_; ++i) sums[i] = std::inner_product(x, x + columns_, &values_[i * columns_], 0.0);
      return sums;
    }
    const Scheme& scheme = scheme_of(format_);
    vector<float> row = prepared(x, columns_, scheme);
    for (size_t start = 0; start < row.size(); start += scheme.group) {
      const std::span group(&row[start], scheme.group);
      float scale = 1e-30;
      for (float value : group) scale = std::max(scale, std::abs(value) / 127);
      for (float& value : group) value = std::nearbyint(value / scale);
      const float total = std::accumulate(group.begin(), group.end(), 0.f) * scale;
      for (int i = 0, at = start; i < rows_; ++i, at += row.size()) {
        const auto [factor, floor] = factors_[at / scheme.group];
        const float dot = std::inner_product(group.begin(), group.end(), &values_[at], 0.0);
        sums[i] = std::fma(-floor, total, std::fma(dot, factor * scale, float(sums[i])));
      }
    }
    return sums;
  }

 private:
  // Where a word of a row lies, if rows have so many `words` and panels that `height`.
  int index_of(int row, int word, int words, int height) const {
    const int panel = word % kPlanes * divide_up(rows_, height) + row / height;
    return (panel * divide_up(words, kPlanes) + word / kPlanes) * height + row % height;
  }

  void fill_dense() {
    const int words = divide_up(columns_, kOctet) * kOctet;
    data_.resize(divide_up(rows_, kStrip) * kStrip * words / (format_ == Format::kFloat ? 1 : 2));
    for (int row = 0; row < rows_; ++row)
      for (int column = 0; column < columns_; ++column)
        values_.push_back(put(data_, index_of(row, column, words, kStrip), uniform(0.3), format_));
  }

  void fill_quantized(const Scheme& scheme, bool extreme) {
    const int words = scheme.words(columns_);
    vector<int> codes(1 << scheme.bits);
    std::iota(codes.begin(), codes.end(), 0);
    std::ranges::sort(codes, {}, [&](int code) { return level_of(scheme, code); });
    data_.resize(divide_up(rows_, kPanel) * kPanel * divide_up(words, kPlanes) * kPlanes);
    for (int row = 0; row < rows_; ++row)
      for (int column = 0; column < scheme.padded(columns_); ++column) {
        const int code = !extreme ? generator() % codes.size() : is_high(row, column) ? codes.back() : codes.front();
        values_.push_back(level_of(scheme, code));
        for (int bit = 0; bit < scheme.bits; ++bit) {
          const int place = place_of_bit(scheme.bits, column, bit);
          data_[index_of(row, place / 32, words, kPanel)] |= uint32_t(code >> bit & 1) << place % 32;
        }
      }
    fill_factors(scheme);
  }

  void fill_factors(const Scheme& scheme) {
    const int scales = scheme.scales(columns_), steps = scheme.has_steps() ? scheme.steps(columns_) : 0;
    const int padded_rows = divide_up(rows_, kPanel) * kPanel;
    const bool is_power = scheme.scaling == Scaling::kPowers;
    scales_.resize(padded_rows * scales / (is_power ? 4 : 2));
    steps_.resize(padded_rows * steps);
    for (int8_t& step : steps_) step = generator();
    for (int row = 0; row < rows_; ++row) {
      const auto at = [&](int place, int count) { return (row / kPanel * count + place) * kPanel + row % kPanel; };
      vector<float> own(scales);
      for (int i = 0; i < scales; ++i) {
        if (const uint32_t byte = pick({120, 121, 123}); is_power)
          scales_[at(i, scales) / 4] |= byte << row % 4 * 8, own[i] = std::ldexp(1, int(byte) - 128);
        else own[i] = put(scales_, at(i, scales), uniform(0.3 / scheme.most / (steps ? 128 : 1)), Format::kHalf);
      }
      for (int group = 0, pair = scheme.pair(); group < scheme.groups(columns_); ++group) {
        auto& factors = factors_.emplace_back();
        for (int i = 0; i < pair; ++i)
          factors[i] = own[group * scheme.group / scheme.block * pair + i] * (steps ? steps_[at(group * pair + i, steps)] : 1);
      }
    }
  }

  int rows_, columns_;
  Format format_;
  vector<uint32_t> data_, scales_;
  vector<int8_t> steps_;
  vector<double> values_;                 // Row by row, these are the numbers, or the levels with their padding.
  vector<std::array<float, 2>> factors_;  // Each group has a scale and a floor.
};

double activate(double x, Activation activation) {
  switch (activation) {
    case Activation::kGelu: return x / 2 * (1 + std::erf(x / std::sqrt(2)));
    case Activation::kGeluTanh: return x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case Activation::kRelu: return std::max(x, 0.0);
    case Activation::kSilu: return x / (1 + std::exp(-x));
    case Activation::kSigmoid: return 1 / (1 + std::exp(-x));
    default: return x;
  }
}

void check_norm(const vector<float>& x, int size, const Norm& norm, vector<float>& out) {
  normalize({x.data(), int64_t(x.size() / size), size, 0, 1, size, norm, nullptr, 1, out.data()});
  for (size_t start = 0; start < x.size(); start += size) {
    double mean = 0, variance = norm.eps;
    for (int i = 0; norm.bias && i < size; ++i) mean += x[start + i] / double(size);
    for (int i = 0; i < size; ++i) variance += std::pow(x[start + i] - mean, 2) / size;
    for (int i = 0; i < size; ++i) {
      const double scaled = (x[start + i] - mean) / std::sqrt(variance) * norm.weight[i];
      expect_near(out[start + i], scaled + (norm.bias ? norm.bias[i] : 0), "normalize");
    }
  }
}

void check_linear(Format format) {
  const int rows = pick({1, 2, 3, 4, 5, 9, 19, 35}), columns = pick({1, 7, 32, 45, 104, 200, 290}), gated = pick({0, 1});
  const int width = pick({1, 15, 16, 49, 101}), outputs = width << gated;
  Weights weights(outputs, columns, format);
  vector<Codebook> codebooks(format == Format::kBFloat && columns % kOctet == 0 ? divide_up(outputs, kStrip) : 0);
  const Matrix matrix = weights.matrix(codebooks.data());
  if (matrix.codebooks && pick({0, 1, 1})) pack(matrix);
  for (const Codebook& codebook : codebooks) outliers += codebook.outliers;
  const auto x = uniforms(rows * columns, 2), gain = uniforms(columns, 1), shift = uniforms(columns, 1);
  const auto bias = uniforms(outputs, 1), residual = uniforms(rows * width, 1);
  const Norm norm{pick({0, 1}) ? gain.data() : nullptr, pick({0, 1}) ? shift.data() : nullptr, 0.01};
  vector<float> input = x, out(rows * width), alone(width), embedded(columns);
  Linear op{x.data(), rows, matrix, norm, bias.data(), Activation(pick({0, 1, 2, 3, 4, 5})), bool(gated),
            float(pick({0, 3})), residual.data(), out.data()};
  linear(op);
  if (norm.weight) check_norm(x, columns, norm, input);

  for (int row = 0; row < rows; ++row) {
    const vector<double> products = weights.products(&input[row * columns]);
    const auto product = [&](int output) { return products[output] + bias[output]; };
    for (int i = 0; i < width; ++i) {
      double y = activate(product(i << gated), op.activation) * (gated ? product(2 * i + 1) : 1);
      if (op.softcap) y = op.softcap * std::tanh(y / op.softcap);
      expect_near(out[row * width + i], y + residual[row * width + i], "linear");
    }
    op.x = &x[row * columns], op.rows = 1, op.residual = &residual[row * width], op.out = alone.data();
    linear(op);
    expect(std::equal(alone.begin(), alone.end(), &out[row * width]), "linear gives a row alone the same bits");
  }
  embed(matrix, outputs - 1, 1, nullptr, embedded.data());
  const vector<double> expected = weights.row(outputs - 1);
  const double tolerance = is_quantized(format) && scheme_of(format).rotated ? 1e-6 : 0;
  for (int i = 0; i < columns; ++i) expect(std::abs(embedded[i] - float(expected[i])) <= tolerance, "embed");
}

// Two adapters of two terms each. The sums are repeated here in the kernel's order, so the bits must be the same.
void check_adapters(Format format) {
  const int rows = pick({1, 3, 8, 35, 150}), columns = pick({1, 45, 104}), outputs = pick({1, 16, 49, 101});
  vector<int64_t> slots(rows), ids(rows);
  for (int row = 0; row < rows; ++row) slots[row] = pick({-1, 0, 1, 1}), ids[row] = generator() % columns;
  const auto x = uniforms(rows * columns, 2);
  const Weights weights(outputs, columns, format), table(columns, outputs, format);
  vector<float> expected(rows * outputs), out(rows * outputs), looked_up(rows * outputs);
  Linear op{.x = x.data(), .rows = rows, .matrix = weights.matrix(), .out = expected.data()};
  linear(op);

  vector<uint32_t> memory;
  vector<Term> terms;
  for (int number = 0; number < 4; ++number) {
    const int panels = divide_up(outputs, kPanel), first = generator() % panels;
    const Term& term = terms.emplace_back(Term{int64_t(4 * memory.size()), pick({0, 1, 2}), columns,
                                               pick({0, 1, 8, 16, 19}), pick({1, 2}), first,
                                               int64_t(1 + generator() % (panels - first))});
    const auto scales = uniforms(term.hidden(), 1);
    vector<float> a = uniforms(term.hidden() * columns, 1), b = uniforms(term.panels * term.rank * kPanel, 1);
    vector<uint32_t> numbers((a.size() + b.size()) * term.number_bytes() / 4);
    for (size_t i = 0; i < a.size(); ++i) a[i] = put(numbers, i, a[i], Format(term.format));
    for (size_t i = 0; i < b.size(); ++i) b[i] = put(numbers, a.size() + i, b[i], Format(term.format));
    for (float scale : scales) memory.push_back(std::bit_cast<uint32_t>(scale));
    memory.insert(memory.end(), numbers.begin(), numbers.end());
    for (int row = 0; row < rows; ++row) {
      if (slots[row] != number / 2) continue;
      vector<float> hidden(term.hidden()), of_id(term.hidden());
      for (int i = 0; i < term.hidden(); ++i) {
        const auto factor = [&](int column) { return a[(i / kPanel * columns + column) * kPanel + i % kPanel]; };
        for (int j = 0; j < columns; ++j) hidden[i] = std::fma(x[row * columns + j], factor(j), hidden[i]);
        hidden[i] *= scales[i], of_id[i] = factor(ids[row]) * scales[i];
      }
      for (int i = 0; i < std::min<int>(term.panels * kPanel, outputs - first * kPanel); ++i)
        for (auto [factors, target] : {std::pair(&hidden, &expected), std::pair(&of_id, &looked_up)}) {
          float sum = 0;
          for (int k = 0; k < term.rank; ++k) {
            const float weight = b[(i / kPanel * term.rank + k) * kPanel + i % kPanel];
            sum = std::fma((*factors)[term.step * k + i % term.step], weight, sum);
          }
          (*target)[row * outputs + first * kPanel + i] += sum;
        }
    }
  }
  op.adapters = {slots.data(), terms.data(), 2, 2, reinterpret_cast<const char*>(memory.data())};
  op.out = out.data();
  linear(op);
  expect(out == expected, "linear with adapters");
  std::ranges::fill(out, 0);
  adapt_embeddings(op.adapters, table.matrix(), ids, 1, out.data());
  expect(out == looked_up, "embeddings with adapters");
}

// With extremes on both sides, a sum of 16 bits is as near to overflowing as it can be.
void check_quantized_bits(Format format, int rows, bool extreme) {
  const int columns = extreme ? 128 : pick({33, 290}), outputs = pick({16, 50});
  const Weights weights(outputs, columns, format, extreme);
  vector<float> x = uniforms(rows * columns, 2), out(rows * outputs);
  if (extreme) {
    vector<double> signs(x.size());  // The first row has pattern 14, which is all of one sign.
    for (size_t i = 0; i < x.size(); ++i) signs[i] = is_high(i / columns + 14, i % columns) ? 1 : -1;
    std::ranges::copy(scheme_of(format).rotated ? rotated_back(signs) : signs, x.begin());
  }
  const Linear op{.x = x.data(), .rows = rows, .matrix = weights.matrix(), .out = out.data()};
  linear(op);
  for (int row = 0; row < rows; ++row)
    expect(std::ranges::equal(weights.products(&x[row * columns]), std::span(&out[row * outputs], outputs)), "the bits of a product");
  for (int row = 0; row < rows; ++row) x[row * columns + generator() % columns] = row % 2 ? INFINITY : NAN;
  linear(op);
  expect(std::ranges::all_of(out, [](float y) { return std::isnan(y); }), "NaN and infinity reach every output");
}

// Evenly spaced levels round a tie to the even one, and a table rounds it up.
int nearest_code(const Scheme& scheme, float ratio) {
  if (!scheme.has_table()) return std::nearbyint(std::clamp<float>(ratio, scheme.least, scheme.most)) - scheme.least;
  int code = 0;
  while (code < 15 && ratio - scheme.least >= (scheme.levels[code] + scheme.levels[code + 1]) / 2.f - scheme.least) ++code;
  return code;
}

// Of the least-squares scales for each candidate's levels, this is the one that takes most from the squared error.
float best_scale(std::span<const float> group, const Scheme& scheme, const vector<float>& extreme_levels) {
  const auto [least, most] = std::ranges::minmax(group);
  float best = 0, best_gain = -1;
  for (float extreme_level : extreme_levels) {
    vector<float> products;
    float squares = 0;
    for (float value : group) {
      const int level = level_of(scheme, nearest_code(scheme, value * (extreme_level / (most > -least ? most : least))));
      products.push_back(level * value), squares += level * level;
    }
    for (int half = scheme.group / 2; half; half /= 2)
      for (int i = 0; i < half; ++i) products[i] += products[half + i];
    if (const float scale = products[0] / squares; scale * products[0] > best_gain) best = scale, best_gain = scale * products[0];
  }
  return best;
}

void check_quantize(Format format) {
  const Scheme& scheme = scheme_of(format);
  const int rows = pick({1, 5}), columns = pick({7, 64, 150}), width = scheme.padded(columns), bytes = width * scheme.bits / 8;
  vector<float> values = uniforms(rows * columns, 1), extreme_levels = uniforms(kCandidates, 2);
  for (float& level : extreme_levels) level += pick({scheme.least, scheme.most});
  vector<uint8_t> codes(rows * bytes), expected_codes = codes;
  vector<uint16_t> scales(rows * scheme.groups(columns));
  quantize({values.data(), rows, columns, format, extreme_levels.data(), codes.data(), scales.data()});
  for (int row = 0; row < rows; ++row) {
    const vector<float> own = prepared(&values[row * columns], columns, scheme);
    for (int start = 0; start < width; start += scheme.group) {
      vector<uint32_t> half(1);
      const float scale = put(half, 0, best_scale({&own[start], size_t(scheme.group)}, scheme, extreme_levels), Format::kHalf);
      expect(scales[(row * width + start) / scheme.group] == half[0], "the scale that quantize chooses");
      for (int column = start; column < start + scheme.group; ++column)
        for (int bit = 0; bit < scheme.bits; ++bit) {
          const int place = row * bytes * 8 + place_of_bit(scheme.bits, column, bit);
          expected_codes[place / 8] |= (nearest_code(scheme, own[column] / scale) >> bit & 1) << place % 8;
        }
    }
  }
  expect(codes == expected_codes, "the codes that quantize chooses");
}

// Rounds a head to the levels of an int8 cache, or rotates it, or both. Only whole runs of 64 channels are rotated.
void as_in_int8_cache(float* x, int size, bool rotates, bool rounds) {
  for (float* run = x; rotates && run + 64 <= x + size; run += 64) {
    for (int i = 0; i < 64; ++i) run[i] *= 0x243F6A8885A308D3 >> i & 1 ? -0.125f : 0.125f;
    for (int apart = 1; apart < 64; apart *= 2)
      for (int i = 0; i < 64; ++i)
        if (const float first = run[i]; !(i & apart)) run[i] += run[i + apart], run[i + apart] = first - run[i + apart];
  }
  float scale = 0;
  for (int i = 0; i < size; ++i) scale = std::max(scale, std::abs(x[i]) / 127);
  for (int i = 0; i < size && rounds; ++i) x[i] = std::nearbyint(x[i] * (1 / scale)) * scale;
}

void check_attention(Format format, int tokens) {
  const int kv_heads = pick({1, 2}), group = pick({1, 3}), queries = kv_heads * group, size = pick({3, 16, 22, 70});
  const int half = pick({0, size / 2}), pages = divide_up(tokens, kPage), heads = queries + 2 * kv_heads;
  const auto qkv = uniforms(tokens * heads * size, 2), turns = uniforms(tokens * 2 * half, 1);
  const bool is_int8 = format == Format::kInt8;
  const int width = divide_up(size, kPage) * kPage, words = is_int8 ? width / 4 + 1 : format == Format::kFloat ? width : width / 2;
  vector<uint32_t> keys(kv_heads * pages * kPage * words, ~0u);
  vector<uint32_t> values = keys;  // NaN in every format.
  vector<int32_t> table;
  for (int page = 0; page < pages; ++page) table.push_back(page);
  std::shuffle(table.begin(), table.end(), generator);
  vector<Place> places;
  for (int token = 0; token < tokens; ++token) places.push_back({0, token, token + 1});
  vector<uint8_t> mask(pick({0, 0, tokens * tokens}));
  for (auto& visible : mask) visible = pick({0, 1, 1});
  vector<float> out(tokens * queries * size), alone(queries * size), turned = qkv;
  Attention op{qkv.data(), places.data(), tokens, keys.data(), values.data(), table.data(), format, queries, kv_heads,
               size, pages, pages, turns.data(), half, mask.empty() ? nullptr : reinterpret_cast<bool*>(mask.data()), tokens, 0.25,
               float(pick({0, 2})), pick({0, 0, 5}), {}, {}, out.data()};
  attention(op);

  const auto head_of = [&](int token, int head) { return &turned[(token * heads + head) * size]; };
  for (int token = 0; token < tokens; ++token)
    for (int head = 0; head < heads; ++head) {
      float* x = head_of(token, head);
      for (int i = 0; i < half && head < queries + kv_heads; ++i) {
        const float cos = turns[token * 2 * half + i], sin = turns[token * 2 * half + half + i], first = x[i];
        x[i] = first * cos - x[half + i] * sin;
        x[half + i] = x[half + i] * cos + first * sin;
      }
      if (is_int8) as_in_int8_cache(x, size, head < queries + kv_heads, head >= queries);
      else for (int i = 0; i < size && head >= queries; ++i) x[i] = rounded(x[i], format);
    }
  for (int token = tokens - 1; token >= 0; token -= 1 + tokens / 8) {
    for (int head = 0; head < queries; ++head) {
      vector<double> sums(size);
      double total = 0;
      for (int key = op.window ? std::max<int>(0, token + 1 - op.window) : 0; key <= token; ++key) {
        if (op.mask && !mask[token * tokens + key]) continue;
        double score = 0;
        for (int i = 0; i < size; ++i) score += 0.25 * head_of(token, head)[i] * head_of(key, queries + head / group)[i];
        const double weight = std::exp(op.softcap ? op.softcap * std::tanh(score / op.softcap) : score);
        for (int i = 0; i < size; ++i) sums[i] += weight * head_of(key, queries + kv_heads + head / group)[i];
        total += weight;
      }
      for (int i = 0; i < size; ++i) {
        const double actual = out[(token * queries + head) * size + i], expected = total ? sums[i] / total : 0;
        // With an int8 cache, the kernel also rounds queries and weights to 16 bits.
        if (is_int8) expect(std::abs(actual - expected) < 3e-4, "attention with an int8 cache");
        else expect_near(actual, expected, "attention");
      }
    }
    Attention one = op;
    one.qkv += token * heads * size, one.places += token, one.tokens = 1, one.out = alone.data();
    one.rotation += token * 2 * half, one.mask += op.mask ? token * tokens : 0;
    attention(one);
    expect(std::equal(alone.begin(), alone.end(), &out[token * queries * size]), "attention gives a token alone the same bits");
  }
}

void check_convolution() {
  const int tokens = pick({1, 2, 9}), channels = pick({1, 19, 300}), taps = pick({2, 3, 4});
  const auto x = uniforms(tokens * 3 * channels, 2), weight = uniforms(channels * taps, 1), bias = uniforms(channels, 1);
  vector<float> state((taps - 1) * channels, NAN), out(tokens * channels), alone(channels);
  vector<Handover> handovers(tokens, {Handover::kNone, Handover::kNone});
  handovers[0].read = Handover::kZeros;
  convolution({x.data(), handovers.data(), tokens, channels, taps, weight.data(), bias.data(), state.data(), out.data()});
  for (int token = 0; token < tokens; ++token) {
    const float* row = &x[token * 3 * channels];
    for (int channel = 0; channel < channels; ++channel) {
      double sum = bias[channel];
      for (int age = 0; age < taps && age <= token; ++age) {
        const float* earlier = row - age * 3 * channels + channel;
        sum += double(weight[channel * taps + taps - 1 - age]) * earlier[0] * earlier[2 * channels];
      }
      expect_near(out[token * channels + channel], row[channels + channel] * sum, "convolution");
    }
    const Handover in_place{token ? 0 : Handover::kZeros, 0};
    convolution({row, &in_place, 1, channels, taps, weight.data(), bias.data(), state.data(), alone.data()});
    expect(std::equal(alone.begin(), alone.end(), &out[token * channels]), "convolution gives a token alone the same bits");
  }
}

double noise(uint64_t seed, uint32_t position, uint32_t token) {
  std::array<uint32_t, 4> words{token, position, 0, 0};
  for (uint32_t round = 0; round < 10; ++round) {
    const uint64_t first = words[0] * 0xD2511F53ull, second = words[2] * 0xCD9E8D57ull;
    words = {uint32_t(second >> 32 ^ words[1] ^ (seed + round * 0x9E3779B9)), uint32_t(second),
             uint32_t(first >> 32 ^ words[3] ^ ((seed >> 32) + round * 0xBB67AE85)), uint32_t(first)};
  }
  return -std::log1p(-(words[0] + words[1] * 0x1p-32) * 0x1p-32);
}

void check_sample() {
  const int vocab = pick({1, 3, 17, 100, 1501, 20011});
  const auto logits = uniforms(vocab, 6);
  const Settings settings{pick({0, 7, 10, 20}) / 10.f, pick({5, 9, 10}) / 10.f, pick({0, 0, 1}) / 10.f};
  const Counters counters{pick({0, 1, 10}), int64_t(generator() * 0x9E3779B97F4A7C15ull), pick({0, 5, 70000})};
  int64_t token;
  ByMode logprobs;
  Summary summary;
  sample({logits.data(), 1, vocab, &settings, &counters, nullptr, 0, &token, &logprobs, &summary});

  vector<float> ranked = logits;
  std::sort(ranked.rbegin(), ranked.rend());
  const auto weight = [&](float logit) { return std::exp((double(logit) - ranked[0]) / (settings.temperature ? settings.temperature : 1)); };
  const auto weight_from = [&](float cutoff) {
    double sum = 0;
    for (float logit : ranked) sum += logit >= cutoff ? weight(logit) : 0;
    return sum;
  };
  float cutoff = ranked.back();
  if (settings.temperature) {
    const int top_k = counters.top_k ? std::min<int>(counters.top_k, vocab) : vocab;
    double missing = settings.top_p < 1 ? settings.top_p * weight_from(ranked[top_k - 1]) : INFINITY;
    for (int i = 0; i < top_k && missing > 0 && weight(ranked[i]) >= settings.min_p; ++i) missing -= weight(cutoff = ranked[i]);
  }
  int winner = 0;
  double best = 0;
  for (int id = 0; id < vocab; ++id) {
    const double ratio = weight(logits[id]) / (settings.temperature ? noise(counters.seed, counters.position, id) : 1);
    if (logits[id] >= cutoff && ratio > best) best = ratio, winner = id;
  }
  expect(token == winner, "the sampled token");
  expect_near(logprobs.tempered, std::log(weight(logits[winner]) / weight_from(ranked.back())), "the tempered log-probability");
  expect_near(logprobs.processed, std::log(weight(logits[winner]) / weight_from(cutoff)), "the processed log-probability");
}

// The sums are all but halfway between two floats, normal or subnormal, where rounding twice goes wrong.
void check_fused_multiply_add() {
  const int power = pick({-149, -140, -127, -60, 0, 103});
  const float nudge = std::ldexp(float(pick({1, 3, 100})), -23), sign = pick({-1, 1});
  const float c = std::ldexp(float(generator() % (1 << 24)), power);
  const float a = std::ldexp(sign * (1 + nudge), power / 2), b = std::ldexp(1 - nudge, power - power / 2 - 1);
  const int lane = pick({0, 1, 2, 3});
  FourFloats as{1, 1, 1, 1}, bs = as, cs = as;
  as[lane] = a, bs[lane] = b, cs[lane] = c;
  expect(fuse(as, bs, cs)[lane] == std::fma(a, b, c), "a multiply-add rounds once");
}

// Each token chooses one expert, by sigmoid scores.
void check_experts(Format format) {
  const int tokens = pick({1, 3, 40}), count = pick({2, 5}), dim = pick({8, 45, 64}), width = pick({3, 40});
  const int stride = 2 * kStrip;
  const Weights up(count * stride, dim, format), down(count * stride, width, format);
  const auto x = uniforms(tokens * dim, 2), logits = uniforms(tokens * count, 2);
  vector<float> out(tokens * dim), alone(dim), hidden(count * stride / 2);
  Experts op{.x = x.data(),
             .tokens = tokens,
             .routing = {logits.data(), count, count, 1, /*is_sigmoid=*/true},
             .up = up.matrix(),
             .down = down.matrix(),
             .activation = Activation::kSilu,
             .scale = 1,
             .out = out.data()};
  experts(op);
  for (int token = 0; token < tokens; ++token) {
    op.x = &x[token * dim], op.tokens = 1, op.routing.logits = &logits[token * count], op.out = alone.data();
    experts(op);
    expect(std::equal(alone.begin(), alone.end(), &out[token * dim]), "experts gives a token alone the same bits");
    const float* best = std::max_element(op.routing.logits, op.routing.logits + count);
    const int first = (best - op.routing.logits) * stride;
    // A last bit of a hidden value could round it to another level, so those come from the kernel for whole matrices.
    linear({.x = op.x, .rows = 1, .matrix = op.up, .activation = op.activation, .gated = true, .out = hidden.data()});
    const vector<double> ups = up.products(op.x), downs = down.products(&hidden[first / 2]);
    for (int i = first; i < first + 2 * width; i += 2)
      expect_near(hidden[i / 2], activate(ups[i], op.activation) * ups[i + 1], "an expert's hidden values");
    for (int i = 0; i < dim; ++i) expect_near(alone[i], activate(*best, Activation::kSigmoid) * downs[first + i], "experts");
  }
}

// With one tap of weight 1, a query, a key or a value is the SiLU of its input.
void check_delta_rule() {
  const int tokens = pick({1, 5, 40}), heads = pick({1, 3}), rows = pick({3, 16, 21}), size = pick({5, 32, 70});
  DeltaRule op{.tokens = tokens, .key_heads = heads, .value_heads = heads, .key_size = rows,
               .value_size = size, .taps = 1};
  const auto x = uniforms(tokens * op.x_width(), 2), rates = uniforms(heads, 2), bias = uniforms(heads, 2);
  vector<float> ones(op.channels(), 1), state(op.snapshot_size()), out(tokens * heads * size), alone(heads * size);
  vector<Handover> handovers(tokens, {Handover::kNone, Handover::kNone});
  op.x = x.data(), op.handovers = handovers.data(), op.weight = ones.data(), op.norm = {ones.data(), nullptr, 0.01};
  op.log_rates = rates.data(), op.step_bias = bias.data(), op.state = state.data(), op.out = out.data();
  delta_rule(op);
  vector<double> memories(heads * rows * size);
  for (int token = 0; token < tokens; ++token) {
    handovers[0] = {token ? 0 : Handover::kZeros, 0};
    op.x = &x[token * op.x_width()], op.tokens = 1, op.out = alone.data();
    delta_rule(op);
    expect(std::equal(alone.begin(), alone.end(), &out[token * heads * size]), "decoding has the bits of prefill");
    const auto silus = [&](int first, int count, bool is_unit) {
      vector<double> values(count);
      for (int i = 0; i < count; ++i) values[i] = activate(op.x[first + i], Activation::kSilu);
      const double length = std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 1e-6));
      for (double& value : values) value /= is_unit ? length : 1;
      return values;
    };
    for (int head = 0; head < heads; ++head) {
      const auto query = silus(head * rows, rows, true), key = silus((heads + head) * rows, rows, true);
      const auto gates = silus(op.channels() + head * size, size, false);
      auto values = silus(2 * heads * rows + head * size, size, false);
      const float* last = op.x + op.x_width() - heads + head;
      const double decay = std::pow(1 + std::exp(*last + bias[head]), -std::exp(rates[head]));
      for (int i = 0; i < size; ++i) {
        double* column = &memories[(head * size + i) * rows];
        const double error = values[i] - decay * std::inner_product(key.begin(), key.end(), column, 0.0);
        for (int row = 0; row < rows; ++row)
          column[row] = decay * column[row] + key[row] * error * activate(last[-heads], Activation::kSigmoid);
        values[i] = std::inner_product(query.begin(), query.end(), column, 0.0) / std::sqrt(rows);
      }
      const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
      const double norm = std::sqrt(squares / size + 0.01);
      for (int i = 0; i < size; ++i) expect_near(alone[head * size + i], values[i] / norm * gates[i], "delta_rule");
    }
  }
}

// The checks above are mostly too small to be shared out. Those below give every parallel loop several items of work,
// so that ThreadSanitizer sees each of them on several threads. `compute` returns all that a kernel has written.
template <class Compute>
void expect_same_on_any_team(const char* what, const Compute& compute) {
  set_team_size(1);
  const auto alone = compute();
  for (int threads : {2, 3, 7}) {
    set_team_size(threads);
    for (int round = 0; round < 4; ++round) expect(compute() == alone, what);
  }
}

// The threads share one row by segments, and several rows by rows.
void share_sampling(int rows) {
  const int vocab = 20011;
  const auto logits = uniforms(rows * vocab, 6);
  vector<Settings> settings;
  vector<Counters> counters;
  vector<int64_t> sources, starts{0}, ids;
  for (int row = 0; row < rows; ++row) {
    settings.push_back({row == 1 ? 0 : 0.7f, 0.9, 0.001}), counters.push_back({row % 3 ? 0 : 500, row, 5});
    sources.push_back(rows - 1 - row), starts.push_back(row + 1), ids.push_back(generator() % vocab);
  }
  vector<uint32_t> allowed(rows * divide_up(vocab, 32));
  for (uint32_t& word : allowed) word = generator();
  const vector<Change> changes(rows, {3, 1.3, -0.5});
  expect_same_on_any_team("sample and resample on several threads", [&] {
    vector<int64_t> tokens(2 * rows);
    vector<ByMode> logprobs(2 * rows);
    vector<Summary> summaries(rows);
    sample({logits.data(), rows, vocab, settings.data(), counters.data(), nullptr, 0, &tokens[0], &logprobs[0], summaries.data()});
    resample({logits.data(), summaries.data(), sources.data(), rows, vocab, settings.data(), counters.data(), allowed.data(),
              starts.data(), ids.data(), changes.data(), &tokens[rows], &logprobs[rows]});
    vector<float> numbers;
    for (const auto [raw, tempered, processed] : logprobs) numbers.insert(numbers.end(), {raw, tempered, processed});
    return std::pair(tokens, numbers);
  });
}

void share_rows() {
  const int rows = 60, columns = 1000;
  auto x = uniforms(rows * columns, 2);
  const auto gain = uniforms(columns, 1);
  expect_same_on_any_team("normalize on several threads", [&] {
    vector<float> out(x.size());
    normalize({x.data(), rows, columns, 0, 1, columns, {gain.data(), nullptr, 0.01}, x.data(), 1, out.data()});
    return out;
  });
  expect_same_on_any_team("divergences on several threads", [&] {
    vector<float> out(rows - 1);
    divergences(x.data(), rows, columns, out.data());
    return out;
  });
  expect_same_on_any_team("join on several threads", [&] {
    struct Joined final : Results {
      vector<float> values;
      void* allocate(const Shape& shape, Type) override { return values.resize(shape.count()), values.data(); }
    } joined;
    const Value half = Tensor{x.data(), Type::kFloat, {rows, columns}}, *halves[] = {&half, &half};
    find_op("cpu_join").run(halves, joined);
    return joined.values;
  });
}

void share_quantize(Format format) {
  const Scheme& scheme = scheme_of(format);
  const int rows = 20, columns = 1000;
  vector<float> values = uniforms(rows * columns, 1), extreme_levels = uniforms(kCandidates, 2);
  for (float& level : extreme_levels) level += scheme.most;
  expect_same_on_any_team("quantize on several threads", [&] {
    vector<uint8_t> codes(rows * scheme.padded(columns) * scheme.bits / 8);
    vector<uint16_t> scales(rows * scheme.groups(columns));
    quantize({values.data(), rows, columns, format, extreme_levels.data(), codes.data(), scales.data()});
    return std::pair(codes, scales);
  });
}

void share_packing() {
  const int strips = 6, columns = 200;
  const Weights weights(strips * kStrip, columns, Format::kBFloat);
  vector<Codebook> codebooks(strips);
  const Matrix matrix = weights.matrix(codebooks.data());
  const auto bytes = [start = static_cast<const char*>(matrix.data)] { return vector(start, start + 2 * strips * kStrip * columns); };
  const auto plain = bytes();
  expect_same_on_any_team("pack on several threads", [&] {
    pack(matrix);
    const auto packed = bytes();
    unpack(matrix);
    expect(packed != plain && bytes() == plain, "unpack undoes pack");
    return packed;
  });
}

void share_experts(Format format) {
  const int tokens = 150, count = 24, chosen = 3, dim = 40, width = 24;
  const Weights up(count * kStrip, dim, format), down(count * kStrip, width, format);
  const auto x = uniforms(tokens * dim, 2), logits = uniforms(tokens * count, 2);
  expect_same_on_any_team("experts on several threads", [&] {
    vector<float> out(x.size());
    experts({.x = x.data(), .tokens = tokens, .routing = {logits.data(), count, count, chosen}, .up = up.matrix(),
             .down = down.matrix(), .activation = Activation::kSilu, .scale = 1, .out = out.data()});
    return out;
  });
}

// Several sequences each get so many new tokens. Between them, the callers take every route of attention/plan.h.
void share_attention(Format format, int sequences, int tokens, int earlier) {
  const int heads = 2, size = 16, table_width = divide_up(earlier + tokens, kPage), pages = sequences * table_width;
  const int words = format == Format::kInt8 ? size / 4 + 1 : size;
  vector<int32_t> tables(pages);
  std::iota(tables.begin(), tables.end(), 0);
  vector<Place> places;
  for (int table = 0; table < sequences; ++table)
    for (int index = earlier; index < earlier + tokens; ++index) places.push_back({table, index, index + 1});
  const auto qkv = uniforms(places.size() * 3 * heads * size, 2);
  expect_same_on_any_team("attention on several threads", [&] {
    vector<uint32_t> keys(heads * pages * kPage * words), values = keys;
    vector<float> out(qkv.size() / 3);
    attention({.qkv = qkv.data(), .places = places.data(), .tokens = int64_t(places.size()), .keys = keys.data(),
               .values = values.data(), .tables = tables.data(), .format = format, .queries = heads, .kv_heads = heads,
               .size = size, .pages = pages, .table_width = table_width, .scale = 0.25, .out = out.data()});
    return std::tuple(out, keys, values);
  });
}

// Each sequence goes on from a snapshot of its own, and overwrites it.
void share_recurrences() {
  const int sequences = 5, each = 4, tokens = sequences * each, channels = 300, taps = 3;
  vector<Handover> handovers(tokens, {Handover::kNone, Handover::kNone});
  for (int own = 0; own < sequences; ++own) handovers[own * each].read = handovers[own * each + each - 1].write = own;
  DeltaRule op{.handovers = handovers.data(), .tokens = tokens, .key_heads = 2, .value_heads = 4, .key_size = 21,
               .value_size = 40, .taps = taps};
  const auto x = uniforms(tokens * 3 * channels, 2), weight = uniforms(channels * taps, 1);
  const auto before = uniforms(sequences * op.snapshot_size(), 1);
  expect_same_on_any_team("convolution on several threads", [&] {
    vector<float> state = before, out(tokens * channels);
    convolution({x.data(), handovers.data(), tokens, channels, taps, weight.data(), nullptr, state.data(), out.data()});
    return std::pair(out, state);
  });
  op.x = x.data(), op.weight = op.log_rates = op.step_bias = weight.data(), op.norm = {weight.data(), nullptr, 0.01};
  expect_same_on_any_team("delta_rule on several threads", [&] {
    vector<float> state = before, out(tokens * op.value_heads * op.value_size);
    op.state = state.data(), op.out = out.data();
    delta_rule(op);
    return std::pair(out, state);
  });
}

}  // namespace

int main() {
  for (int round = 0; round < 10000; ++round) check_fused_multiply_add();
  for (int round = 0; round < 150; ++round) {
    set_team_size(1 + round / 50);
    check_linear(Format(round % 3));
    check_linear(Format(int(Format::kInt8) + round % std::size(kSchemes)));
    check_adapters(Format(round % kFormats));
    check_sample();
    check_convolution();
    check_experts(Format(round % kFormats));
    check_delta_rule();
    if (round % 4 == 0) check_attention(Format(round % 3), round % 20 ? pick({1, 17, 40}) : 290);
    if (round % 8 == 1) check_attention(Format::kInt8, round % 48 == 1 ? 290 : pick({1, 17, 40}));
  }
  for (Format format = Format::kInt8; int(format) < kFormats; format = Format(int(format) + 1)) {
    for (int rows : {1, 2, 3, 16, 19, 20, 23, 70})
      for (bool extreme : {false, true}) check_quantized_bits(format, rows, extreme);
    for (int round = 0; round < 20 && can_round_to(format); ++round) check_quantize(format);
  }
  for (int rows : {1, 6}) share_sampling(rows);
  share_rows();
  share_packing();
  share_recurrences();
  for (Format format = Format::kFloat; int(format) < kFormats; format = Format(int(format) + 1)) {
    share_experts(format);
    if (can_round_to(format)) share_quantize(format);
    if (int(format) > int(Format::kInt8)) continue;  // No cache has a later format.
    share_attention(format, 16, 1, 100);
    share_attention(format, 3, 40, 5);
    share_attention(format, 1, 1, 1100);
  }
  expect(outliers > 0, "some packed strip had outliers");
  std::printf("%d checks passed\n", checks);
}
