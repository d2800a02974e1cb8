// Products with a weight matrix. Activations are float32. No result depends on the other rows of a batch, or on the
// number of threads.
#pragma once

#include <cstdint>
#include <optional>

#include "rowwise.h"

namespace pallasite {

// The numbers of both enums are those of calls/products.py.
enum class WeightFormat : int32_t {
  kFloat32,
  kBfloat16,
  kFloat16,
  kInt8,
  kInt4,
  kFp8,
  // Each of the others serves many formats, which a Scheme tells apart.
  kScaledIntegers,
  kScaledIntegerLevels,
  kScaledFp8,
  kScaledFloatLevels,
};
enum class NumberType : int32_t { kNone, kFloat32, kBfloat16, kFloat16, kInt8, kUint8, kE4m3, kE8m0 };

// Where a panel's arrays are, and how they make weights: step * scale * (level - center - zero point) - minimum.
// Its fields are words, in the order of those in calls/products.py.
struct Scheme {
  int32_t zeros_at, block_scales_at, block_zeros_at, codes_at;  // in bytes; the scales come first
  int32_t code_bits;                                            // of the levels, 5, 6 or 8, where there is a table
  int32_t center;
  int32_t group_size, block_size;  // powers of two
  NumberType scale_type, zero_type, block_type;
  int32_t zeros_are_minimums;
  float step;
};

constexpr int kGroup = 32;          // inputs are padded to a multiple of this
constexpr int kWholeRow = 1 << 30;  // as the size of a group or a block; see calls/products.py

enum class Bfloat16Layout : int64_t { kPlain, kCompact, kFixedPoint };  // see bfloat16_matrix.h

// The beginning of a matrix in bfloat16, whose panels may differ in size. It takes at most a cache line for each of
// them.
struct Directory {
  Bfloat16Layout layout;

  static const Directory& of(const char* packed) { return *reinterpret_cast<const Directory*>(packed); }

  // Where each panel begins, and the last one ends, in bytes.
  const int64_t* starts() const { return reinterpret_cast<const int64_t*>(this + 1); }
  int64_t* starts() { return reinterpret_cast<int64_t*>(this + 1); }
};

// A panel is its scales, its zeros, its blocks' factors, padding to a cache line, and its codes. Each is
// [words, outputs of the panel]: a word holds as many of one output's next inputs as its format packs.
struct PackedMatrix {
  WeightFormat format;
  int64_t outputs, inputs;
  const char* panels;
  int64_t panel_bytes;
  Scheme scheme;
  const float* levels;    // of the sixteen codes, in the formats that have a table
  bool may_round_inputs;  // to 16 bits, for bfloat16 and fp8 weights, where the processor multiplies those faster

  bool is_fp8() const { return format == WeightFormat::kFp8 || format == WeightFormat::kScaledFp8; }
  const Directory& directory() const { return Directory::of(panels); }
  const char* panel(int64_t index) const {
    return panels + (format == WeightFormat::kBfloat16 ? directory().starts()[index] : index * panel_bytes);
  }
};

// What becomes of the sums: y = activation(sums + bias).
struct Results {
  float* y;
  const float* bias = nullptr;
  std::optional<Nonlinearity> activation = {};
  bool gated = false;  // the first half of the outputs is activated, and multiplies the second; both are whole panels

  int halves() const { return gated ? 2 : 1; }
};

// Into how many equal parts a product cuts the matrix, to read them side by side.
int parts_read_together(int64_t rows, const PackedMatrix& weights, const Results& results);

void matmul(const float* x, int64_t rows, const PackedMatrix& weights, const Results& results);

struct ExpertProduct {
  const float* x;
  int64_t rows;
  PackedMatrix weights;
  float* y;
};

// Does them all, and may reorder them.
void matmul_each(ExpertProduct* first, ExpertProduct* end);

}  // namespace pallasite
