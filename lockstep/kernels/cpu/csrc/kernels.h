// The kernels, on plain pointers. They trust their arguments: ops.cpp checks them.
// The Python module of the same name as each kernel describes what it computes.
#pragma once

#include <cstdint>

namespace lockstep {

constexpr int kPage = 16;   // Tokens per page of the cache. A head's width there is a multiple of it too.
constexpr int kPanel = 16;  // Outputs per panel of a quantised matrix.
constexpr int kStrip = 48;  // Outputs per item of work. A strip is one panel of a dense matrix, or three quantised.
constexpr int kGroup = 32;  // Values per quantisation group.
constexpr int kOctet = 8;   // A dense matrix's columns are padded to a multiple of this.
constexpr int kPlanes = 4;  // Parts of a matrix that are read side by side.

constexpr int64_t divide_up(int64_t size, int64_t part) { return (size + part - 1) / part; }

enum class Format { kFloat, kBFloat, kHalf, kInt8, kInt4 };
enum class Activation { kNone, kGelu, kGeluTanh, kRelu, kSilu };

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
};

struct Norm {
  const float* weight;  // Null for no norm.
  const float* bias;    // Null for an RMS norm.
  float eps;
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

struct Quantization {
  const float* values;
  int64_t rows, columns, bits;
  const float* extreme_levels;
  int64_t candidates;  // So many levels are tried.
  uint8_t* codes;
  uint16_t* scales;
};

void linear(const Linear& op);
void attention(const Attention& op);
void convolution(const Convolution& op);
void quantize(const Quantization& op);
void sample(const Sample& op);
void normalize(const float* x, int64_t rows, int64_t size, const Norm& norm, const float* residual, float* out);
void embed(const Matrix& matrix, int64_t row, float scale, const float* residual, float* out);
// These two write to the matrix and its codebooks.
void pack(const Matrix& matrix);
void unpack(const Matrix& matrix);
int64_t spare_bytes(const Matrix& matrix);
void divergences(const float* logprobs, int64_t rows, int64_t vocab, float* out);
void rotation(int64_t position, const float* frequencies, int64_t count, float scale, float* out);
const char* instruction_set();  // The one that the kernels were built for.

}  // namespace lockstep
