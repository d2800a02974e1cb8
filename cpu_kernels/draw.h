// Drawing a token from a row of scores, as model/ops/reference/draw.py defines it.
#pragma once

#include <cstdint>

namespace pallasite {

struct DrawSettings {
  uint32_t key[2];
  int32_t position;
  float temperature;  // 0 takes the likeliest token
  float min_p;
  int32_t top_k;  // 0 keeps all
  float top_p;
};

// Among NaNs, it is any place of the row.
int32_t draw(const float* scores, int64_t count, const DrawSettings& settings);

}  // namespace pallasite
