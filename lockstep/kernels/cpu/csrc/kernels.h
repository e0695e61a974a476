// The kernels, on plain pointers. They trust their arguments: ops.cpp checks them.
// The Python module of the same name as each kernel describes what it computes.
#pragma once

#include <cstdint>
#include <span>

#include "schemes.h"

namespace lockstep {

constexpr int kPage = 16;   // Tokens per page of the cache. A head's width there is a multiple of it too.
constexpr int kPanel = 16;  // Outputs per panel of a quantised matrix.
constexpr int kStrip = 48;  // Outputs per item of work. A strip is one panel of a dense matrix, or three quantised.
constexpr int kOctet = 8;   // A dense matrix's columns are padded to a multiple of this.
constexpr int kPlanes = 4;  // Parts of a matrix that are read side by side.
constexpr int kCandidates = 8;  // Scales that `quantize` tries for each group.

enum class Activation { kNone, kGelu, kGeluTanh, kRelu, kSilu, kSigmoid };

// How one strip of bfloat16 weights is packed: see packing.h. All zeros says that it is not.
struct Codebook {
  uint8_t highs[16];
  uint32_t outliers, is_used;
};

struct Matrix {
  const void* data;
  const void* scales;
  const Codebook* codebooks;  // Null, or one for each strip.
  Format format;
  int64_t rows, columns;
  int64_t plane_rows = rows;  // If these rows are part of a larger matrix, that one's count sets its planes apart.
  const int8_t* steps = nullptr;
};

struct Norm {
  const float* weight;  // Null for no norm.
  const float* bias;    // Null for an RMS norm.
  float eps;
};

struct Normalization {
  const float* x;
  int64_t rows, columns;
  int64_t start, groups, size;  // From column `start` on, so many groups of `size` columns are normalised.
  Norm norm;
  const float* residual;
  float factor;
  float* out;
};

// With a limit above 0, a gated product is gpt-oss's, whatever its activation.
struct Clamp {
  float limit, slope;
};

// One low-rank update of some of a product's outputs. Its scales, its A and its B follow each other from `offset` on.
struct Term {
  int64_t offset, format, inputs, rank, step, first_panel, panels;

  int64_t hidden() const { return divide_up(rank * step, kPanel) * kPanel; }
  int64_t number_bytes() const { return Format(format) == Format::kFloat ? 4 : 2; }
  int64_t bytes_before(int64_t panel_of_b) const {
    return hidden() * sizeof(float) + (hidden() * inputs + panel_of_b * rank * kPanel) * number_bytes();
  }
};

// Each row's adapter, and each adapter's terms for one product.
struct Adapters {
  const int64_t* slots;  // A row without an adapter has -1. It is null if no row has one.
  const Term* terms;
  int64_t count, stride;  // A slot has so many terms, and the next slot's lie `stride` terms further on.
  const char* weights;
  bool has_next = false;  // True if each slot's terms are followed by those of the next product.

  std::span<const Term> terms_of(int64_t slot) const { return {terms + slot * stride, size_t(count)}; }
};

struct Linear {
  const float* x;
  int64_t rows;
  Matrix matrix;
  Norm norm;
  const float* bias;
  Activation activation;
  bool gated;
  float softcap;
  const float* residual;
  float* out;
  float scale = 1;
  const float* times = nullptr;
  Clamp clamp = {};
  Adapters adapters = {};
};

// Some outputs of some rows of a product. In `linear` it is one item of work.
struct Piece {
  int64_t first_output, outputs, first_row, rows;
};

// Some consecutive rows of a product, and the row of a stack of matrices at which theirs begins.
struct Portion {
  int64_t first_row, rows, first_weight;
};

struct Routing {
  const float* logits;
  int64_t stride;  // Rows of logits lie this far apart.
  int64_t experts, chosen;
  bool is_sigmoid, is_normalized;
  const float *preferences, *scales;
};

struct Experts {
  const float* x;
  int64_t tokens;
  Norm norm;
  Routing routing;
  Matrix up, down;  // Each is a stack, in which all the experts have equally many rows.
  const float *up_bias, *down_bias;
  Activation activation;
  Clamp clamp;
  const float* shared;
  float scale;
  const float* residual;
  float* out;
};

struct Place {
  int64_t table, index, end;
};

struct Attention {
  const float* qkv;
  const Place* places;
  int64_t tokens;
  void *keys, *values;  // One layer of the cache.
  const int32_t* tables;
  Format format;
  int64_t queries, kv_heads, size, pages, table_width;
  const float* rotation;
  int64_t frequencies;
  const bool* mask;
  int64_t mask_width;
  float scale, softcap;
  int64_t window;
  Norm query_norm, key_norm;
  float* out;
  const float *sinks = nullptr, *query_scales = nullptr;
  bool writes = true;
};

// The snapshots of recurrent state that a token starts from and leaves behind.
struct Handover {
  static constexpr int64_t kNone = -1, kZeros = -2;
  int64_t read, write;
};

struct Convolution {
  const float* x;
  const Handover* handovers;
  int64_t tokens, channels, taps;
  const float *weight, *bias;
  float* state;  // One layer's snapshots.
  float* out;
};

struct DeltaRule {
  static constexpr int64_t kValueUnit = 64;  // In a snapshot, the size of a value is rounded up to a multiple of this.

  const float* x;
  const Handover* handovers;
  int64_t tokens, key_heads, value_heads, key_size, value_size, taps;
  const float *weight, *log_rates, *step_bias;
  Norm norm;
  float* state;  // One layer's snapshots.
  float* out;

  int64_t channels() const { return 2 * key_heads * key_size + value_heads * value_size; }
  int64_t x_width() const { return channels() + value_heads * (value_size + 2); }
  int64_t padded_value_size() const { return divide_up(value_size, kValueUnit) * kValueUnit; }
  int64_t memory_size() const { return key_size * padded_value_size(); }
  int64_t snapshot_size() const { return value_heads * memory_size() + (taps - 1) * channels(); }
};

struct Settings {
  float temperature, top_p, min_p;
};

struct Counters {
  int64_t top_k, seed, position;
};

struct ByMode {
  float raw, tempered, processed;
};

struct Summary {
  ByMode log_sums;
  float peak, cutoff;
};

struct Sample {
  const float* logits;
  int64_t rows, vocab;
  const Settings* settings;
  const Counters* counters;
  const float* q;
  int64_t first_token;
  int64_t* tokens;
  ByMode* logprobs;
  Summary* summaries;
};

struct Change {
  float bias, penalty, offset;
};

struct Resample {
  const float* logits;
  const Summary* summaries;  // There is one for each row of `logits`. All that follows is for each of `sources`.
  const int64_t* sources;
  int64_t rows, vocab;
  const Settings* settings;
  const Counters* counters;
  const uint32_t* allowed;
  const int64_t *starts, *ids;
  const Change* changes;
  int64_t* tokens;
  ByMode* logprobs;
};

struct Quantization {
  const float* values;
  int64_t rows, columns;
  Format format;
  const float* extreme_levels;
  uint8_t* codes;
  uint16_t* scales;
};

// Whole rows on their way into `[planes, panels, rounds, panel_rows, word]`, where they are `row_step` rows apart.
struct Interleaving {
  const char* values;
  int64_t rows, first_row, row_step;
  char* target;
  int64_t planes, panels, rounds, panel_rows, word_bytes;
};

void linear(const Linear& op);
// Multiplies each portion of the rows by its own `outputs` rows of `op.matrix`, and adds their part of `op.bias`.
// If there are `sources`, row i is row `sources[i]` of `op.x`. There is no residual.
void linear_in_portions(const Linear& op, int64_t outputs, std::span<const Portion> portions, const int64_t* sources);
void experts(const Experts& op);
void attention(const Attention& op);
void convolution(const Convolution& op);
void delta_rule(const DeltaRule& op);
void quantize(const Quantization& op);
void interleave(const Interleaving& op);
void sample(const Sample& op);
void resample(const Resample& op);
void normalize(const Normalization& op);
void embed(const Matrix& matrix, int64_t row, float scale, const float* residual, float* out);
// Adds the adapters' part to what `embed` has written for `ids`.
void adapt_embeddings(const Adapters& adapters, const Matrix& matrix, std::span<const int64_t> ids, float scale,
                      float* out);
// These two write to the matrix and its codebooks.
void pack(const Matrix& matrix);
void unpack(const Matrix& matrix);
int64_t spare_bytes(const Matrix& matrix);
void divergences(const float* logprobs, int64_t rows, int64_t vocab, float* out);
void rotation(int64_t position, const float* frequencies, int64_t count, float scale, float* out);
float query_scale(int64_t position, int64_t period, float growth);
const char* instruction_set();  // The one that the kernels were built for.

}  // namespace lockstep
