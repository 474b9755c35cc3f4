// out = x @ weights.T for up to MAX_ROWS rows of x. workers/kernels/hopper/skinny_matmul.py launches it.
//
// Such a matmul takes as long as reading the weights does, and is so short that every launch shows. So the RMSNorm
// before it, and the bias and the activation or the residual after it, are fused in.
//
// A block takes a tile of 16 rows of the weights at a time, and a pipeline stage holds K_BYTES of each of them. In a
// gated matmul, the tile has 8 rows of gate and their 8 rows of up. One producer thread copies, and the consumer warps
// split each stage's columns between them. The weights are the MMAs' A operand, and x is B.
//
// The launcher defines MAX_ROWS, K_BYTES, CONSUMER_WARPS, STAGES and MAX_CHOICES. If the last is not 0, the weights are
// those of a layer's experts, of which one token has chosen some; workers/kernels/hopper/skinny_experts.py says more.

#include "hopper.cuh"

constexpr int X_RATIO = FP8 ? 2 : 1;  // bytes of x for each byte of the weights
// A stage has the weights, then x, then the norm's weight.
constexpr int X_OFFSET = 16 * K_BYTES, NORM_OFFSET = X_OFFSET + MAX_ROWS * X_RATIO * K_BYTES;
constexpr int STAGE_BYTES = NORM_OFFSET + X_RATIO * K_BYTES;
constexpr int ROW_GROUPS = (MAX_ROWS + 7) / 8;  // one MMA takes 8 rows of x
constexpr bool EXPERTS = MAX_CHOICES;

__shared__ int chosen_experts[MAX_CHOICES + 1];

struct Params {
  const float* scales;         // one for each row of FP8 weights, or for each chosen expert
  const unsigned short* bias;  // one for each row of the weights, or null
  unsigned short* out;         // [rows, width]
  int rows, width, weight_row_bytes, apply_norm, gated, add_to_out;
  float eps;
  int choices, expert_rows;  // the experts that were chosen, and the rows of the weights that each expert has

  INLINE int steps_in_row() const { return (weight_row_bytes + K_BYTES - 1) / K_BYTES; }
  INLINE int k_steps() const { return steps_in_row() * (EXPERTS && !gated ? choices : 1); }
  INLINE int gate_rows() const { return EXPERTS ? expert_rows / 2 : width; }  // in each gated matrix
  INLINE int tile_n() const { return gated ? 8 : 16; }                        // columns of the output in a tile

  // These two count only this block's tiles.
  INLINE int tiles() const { return ((width + tile_n() - 1) / tile_n() - blockIdx.x + gridDim.x - 1) / gridDim.x; }
  INLINE int first_column(int tile) const { return (blockIdx.x + tile * gridDim.x) * tile_n(); }

  // Where a tile's step begins in the weights.
  INLINE int first_row(int tile, int step) const {
    const int column = first_column(tile);
    if (!EXPERTS) return column;
    if (gated) return chosen_experts[column / gate_rows()] * expert_rows + column % gate_rows();
    return chosen_experts[step / steps_in_row()] * expert_rows + column;
  }
};

// The maps count columns in words of 8 bytes. A box has one stage's columns of 8 rows of the weights, of all rows of x,
// or of the norm's weight. TMA fills what lies beyond the last column with zeros.
INLINE void producer(const TensorMap& x, const TensorMap& weights, const TensorMap& norm, const Params& params,
                     u32 smem, Pipeline<STAGES> pipeline) {
  const int k_steps = params.k_steps(), loads = params.tiles() * k_steps;
  const auto stage = [&](int n) { return smem + n % STAGES * STAGE_BYTES; };
  const auto load_weights = [&](int n) {
    const int step = n % params.steps_in_row(), first = params.first_row(n / k_steps, n % k_steps);
    pipeline.producer_acquire(n);
    pipeline.producer_expect(n, X_OFFSET + (params.rows + params.apply_norm) * X_RATIO * K_BYTES);
    tma_load(stage(n), weights, step * K_BYTES / 8, first, pipeline.full_barrier(n), evict_first());
    tma_load(stage(n) + X_OFFSET / 2, weights, step * K_BYTES / 8, first + (params.gated ? params.gate_rows() : 8),
             pipeline.full_barrier(n), evict_first());
  };

  // No kernel writes the weights, so they can be loading while the kernel before this one ends.
  for (int n = 0; n < min(STAGES, loads); ++n) load_weights(n);
  prefetch_map(x), prefetch_map(norm);
  pdl_wait();
  for (int n = 0; n < loads; ++n) {
    const int step = n % params.steps_in_row(), row = EXPERTS ? n % k_steps / params.steps_in_row() : 0;
    if (n >= STAGES) load_weights(n);
    tma_load(stage(n) + X_OFFSET, x, X_RATIO * step * K_BYTES / 8, row, pipeline.full_barrier(n), evict_normal());
    if (params.apply_norm)
      tma_load(stage(n) + NORM_OFFSET, norm, X_RATIO * step * K_BYTES / 8, 0, pipeline.full_barrier(n), evict_normal());
  }
}

INLINE void load_shared(u32 (&four)[4], u32 address) {
  asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])
               : "r"(address)
               : "memory");
}

// A thread loads adjacent elements along K. That is not mma's fragment layout, but both operands are permuted alike, so
// the product is the same. Of the norm, only the weight is applied here; the epilogue divides by the RMS.
template <bool NORM, bool SUM_SQUARES>
INLINE void accumulate(const Params& params, u32 stage, int k, float (&acc)[ROW_GROUPS][2][4],
                       float (&squares)[ROW_GROUPS]) {
  const int row = threadIdx.x % 32 / 4;
  u32 weights[2][4], norm_weight[4], x[4];
  load_shared(weights[0], stage + row * K_BYTES + k), load_shared(weights[1], stage + (row + 8) * K_BYTES + k);
#pragma unroll
  for (int half = 0; half < X_RATIO; ++half) {
    u32 a[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      a[i / 4][i % 4] = FP8 ? upcast_fp8(weights[i % 2][2 * half + i / 4], i / 2 % 2) : weights[i % 2][i / 2];
    if (NORM) load_shared(norm_weight, stage + NORM_OFFSET + X_RATIO * k + 16 * half);
#pragma unroll
    for (int group = 0; group < ROW_GROUPS; ++group) {
      load_shared(x, stage + X_OFFSET + X_RATIO * (min(8 * group + row, params.rows - 1) * K_BYTES + k) + 16 * half);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (SUM_SQUARES) squares[group] += unpack(x[i]).x * unpack(x[i]).x + unpack(x[i]).y * unpack(x[i]).y;
        if (NORM) asm("mul.rn." DTYPE "x2 %0, %0, %1;" : "+r"(x[i]) : "r"(norm_weight[i]));
      }
      mma(acc[group][0], a[0], x[0], x[1]), mma(acc[group][1], a[1], x[2], x[3]);
    }
  }
}

// The options are template arguments so that a stage has no branch, and all its loads can be in flight at once.
template <bool NORM, bool SUM_SQUARES>
INLINE void mainloop(const Params& params, u32 smem, Pipeline<STAGES> pipeline, u32& n, float (&acc)[ROW_GROUPS][2][4],
                     float (&squares)[ROW_GROUPS]) {
  const int thread_k = threadIdx.x / 32 * 64 + threadIdx.x % 4 * 16;  // in bytes of the weights, as k is
  for (int step = 0; step < params.k_steps(); ++step, ++n) {
    pipeline.consumer_wait(n);
#pragma unroll
    for (int k = 0; k < K_BYTES; k += 64 * CONSUMER_WARPS)
      accumulate<NORM, SUM_SQUARES>(params, smem + n % STAGES * STAGE_BYTES, thread_k + k, acc, squares);
    __syncwarp();
    if (threadIdx.x % 32 == 0) pipeline.consumer_release(n);
  }
}

// A thread's accumulators are for the tile's rows lane / 4 and lane / 4 + 8 of the weights, and for the rows
// 2 * (lane % 4) and the next of each group of x. The warps take turns to add up everyone's and run the epilogue.
INLINE void consumer(const Params& params, u32 smem, Pipeline<STAGES> pipeline) {
  __shared__ float warp_sums[2][CONSUMER_WARPS][ROW_GROUPS * 4][32], warp_squares[CONSUMER_WARPS][ROW_GROUPS * 8];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  pdl_wait();
  u32 n = 0;
  for (int tile = 0; tile < params.tiles(); ++tile) {
    const bool runs_epilogue = warp == tile % CONSUMER_WARPS, sum_squares = params.apply_norm && tile == 0;
    const auto row = [&](int i) { return i / 4 * 8 + lane % 4 * 2 + i % 2; };
    const auto column = [&](int i) { return params.first_column(tile) + lane / 4 + (i & 2) * 4; };
    const auto is_stored = [&](int i) {
      return row(i) < params.rows && column(i) < params.width && !(params.gated && i & 2);
    };
    unsigned short residual[ROW_GROUPS * 4] = {};
#pragma unroll
    for (int i = 0; i < ROW_GROUPS * 4; ++i)
      if (params.add_to_out && runs_epilogue && is_stored(i))
        residual[i] = __ldcg(params.out + row(i) * params.width + column(i));
    const int last = params.width - 1, upper = min(column(0), last);
    const int lower = params.gated ? params.width + upper : min(column(2), last);
    float scales[2] = {1, 1};
    unsigned short bias[2] = {};
    if (FP8 && runs_epilogue) scales[0] = params.scales[upper], scales[1] = params.scales[lower];
    if (EXPERTS && params.gated && runs_epilogue) scales[1] = __ldcg(params.scales + upper / params.gate_rows());
    if (params.bias && runs_epilogue) bias[0] = params.bias[upper], bias[1] = params.bias[lower];

    float acc[ROW_GROUPS][2][4] = {}, squares[ROW_GROUPS] = {};
    if (sum_squares) mainloop<true, true>(params, smem, pipeline, n, acc, squares);
    else if (params.apply_norm) mainloop<true, false>(params, smem, pipeline, n, acc, squares);
    else mainloop<false, false>(params, smem, pipeline, n, acc, squares);

#pragma unroll
    for (int i = 0; i < ROW_GROUPS * 4; ++i)
      warp_sums[tile % 2][warp][i][lane] = acc[i / 4][0][i % 4] + acc[i / 4][1][i % 4];
#pragma unroll
    for (int group = 0; group < ROW_GROUPS; ++group)
      if (sum_squares) {
        for (int offset = 1; offset < 4; offset *= 2) squares[group] += __shfl_xor_sync(~0u, squares[group], offset);
        if (lane % 4 == 0) warp_squares[warp][8 * group + lane / 4] = squares[group];
      }
    asm volatile("bar.sync 1, %0;" ::"n"(32 * CONSUMER_WARPS) : "memory");
    if (!runs_epilogue) continue;

    const auto reduced = [&](int i) {
      float total = 0, square = 0;
      for (int each = 0; each < CONSUMER_WARPS; ++each)
        total += warp_sums[tile % 2][each][i][lane], square += warp_squares[each][row(i)];
      if (params.apply_norm) total *= rsqrtf(square / (X_RATIO * params.weight_row_bytes / 2) + params.eps);
      return total * scales[i / 2 % 2] + unpack(bias[i / 2 % 2]).x;
    };
#pragma unroll
    for (int i = 0; i < ROW_GROUPS * 4; ++i)
      if (is_stored(i)) {
        const float result =
            params.gated ? gated_mul(params.gated, reduced(i), reduced(i | 2)) : reduced(i) + unpack(residual[i]).x;
        params.out[row(i) * params.width + column(i)] = pack(result, 0);
      }
  }
}

extern "C" __global__ void __launch_bounds__(32 * CONSUMER_WARPS + 32, 1)
    skinny_matmul(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weights,
                  const __grid_constant__ TensorMap norm, const float* scales, const unsigned short* bias,
                  unsigned short* out, int rows, int width, int weight_row_bytes, int apply_norm, int gated,
                  int add_to_out, float eps, const int* topk_ids, int choices, int expert_rows) {
  const Params params{scales,     bias,  out,        rows, width,   weight_row_bytes,
                      apply_norm, gated, add_to_out, eps,  choices, expert_rows};
  const u32 smem = shared_memory();
  const Pipeline<STAGES> pipeline{smem + STAGES * STAGE_BYTES};
  if (!(EXPERTS && gated)) pdl_launch_dependents();
  if (threadIdx.x == 0) pipeline.init(CONSUMER_WARPS);
  if (threadIdx.x == 32 * CONSUMER_WARPS) prefetch_map(weights);
  // The experts' second launch starts only after the first has waited for the routing, so it need not wait for that.
  if (EXPERTS && gated) pdl_wait(), pdl_launch_dependents();
  if (EXPERTS && threadIdx.x < choices) chosen_experts[threadIdx.x] = __ldcg(topk_ids + threadIdx.x);
  __syncthreads();
  if (threadIdx.x < 32 * CONSUMER_WARPS) consumer(params, smem, pipeline);
  else if (threadIdx.x == 32 * CONSUMER_WARPS) producer(x, weights, norm, params, smem, pipeline);
}
