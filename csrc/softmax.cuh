// The softmax of the attention kernels that use wgmma. The kernel defines TILE, the tokens that it scores at a time,
// before it includes this file.

// Online softmax with conditional rescaling. A thread has two rows, 8 apart, and two columns in every eight.
//
// A row's P is relative to `row_max`, its greatest score at the time of the last rescale. It is rescaled again only
// when P grows past RESCALE_THRESHOLD, so most tiles need neither a maximum nor a rescale. Below that, P fits float16.
struct Softmax {
  static constexpr float RESCALE_THRESHOLD = 1 << 14;

  int positions[2], window;
  float scales[2];
  float row_max[2] = {-1e30f, -1e30f}, row_sum[2] = {};

  INLINE void cap(float (&scores)[TILE / 2], float softcap) const {
    const float caps[2] = {softcap * LOG2_E / scales[0], softcap * LOG2_E / scales[1]};  // for the unscaled scores
#pragma unroll
    for (int i = 0; i < TILE / 2; ++i) scores[i] = capped(scores[i], caps[i / 2 % 2]);
  }

  // The distance is unsigned, so one comparison masks both the future and what lies before the window.
  INLINE void mask(float (&scores)[TILE / 2], int first_token) const {
#pragma unroll
    for (int i = 0; i < TILE / 2; ++i) {
      const u32 distance = positions[i / 2 % 2] - first_token - threadIdx.x % 4 * 2 - (i / 4 * 8 + i % 2);
      if (distance >= u32(window)) scores[i] = __int_as_float(0xff800000);
    }
  }

  template <int SIZE>
  INLINE void rescale(const float (&scores)[TILE / 2], float (&acc)[SIZE]) {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      float new_max = row_max[j];
#pragma unroll
      for (int i = 2 * j; i < TILE / 2; i += 4) new_max = fmaxf(new_max, fmaxf(scores[i], scores[i + 1]));
      for (int offset = 1; offset < 4; offset *= 2) new_max = fmaxf(new_max, __shfl_xor_sync(~0u, new_max, offset));
      const float factor = fast_exp2((row_max[j] - new_max) * scales[j]);
      row_max[j] = new_max, row_sum[j] *= factor;
#pragma unroll
      for (int i = 2 * j; i < SIZE; i += 4) acc[i] *= factor, acc[i + 1] *= factor;
    }
  }

  // Computes P from the scores. Returns its sums over the thread's columns, for each of the two rows.
  INLINE float2 exponentiate(const float (&scores)[TILE / 2], u32 (&p)[TILE / 4]) const {
    float sums[2];
#pragma unroll
    for (int i = 0; i < TILE / 4; ++i) {
      const float scale = scales[i % 2], shift = -row_max[i % 2] * scale;
      const float left = fast_exp2(fmaf(scores[2 * i], scale, shift));
      const float right = fast_exp2(fmaf(scores[2 * i + 1], scale, shift));
      sums[i % 2] = i < 2 ? left + right : sums[i % 2] + (left + right);
      p[i] = pack_for_mma(left, right);
    }
    return {sums[0], sums[1]};
  }

  template <int SIZE>
  INLINE void update(const float (&scores)[TILE / 2], u32 (&p)[TILE / 4], float (&acc)[SIZE], bool is_first) {
    float2 sums;
    if (!is_first) sums = exponentiate(scores, p);
    if (is_first || __any_sync(~0u, sums.x + sums.y > RESCALE_THRESHOLD)) {
      rescale(scores, acc);
      sums = exponentiate(scores, p);
    }
    row_sum[0] += sums.x, row_sum[1] += sums.y;
  }
};
