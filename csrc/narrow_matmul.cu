// x @ weights.T on Hopper, for up to MAX_ROWS rows of x. workers/kernels/hopper/narrow_matmul.py launches it.
//
// With so few rows, the time goes to reading the weights, so every SM should read an equal share of them without a
// pause. The weights are wgmma's A operand, which lets a tile have any number of *groups* up to 16. A group is 8 rows
// of the weights' first half and the same 8 of their second half, and one consumer warp multiplies it.
//
// As in tiled_matmul.cu, the product is written as activation(first half) * second half, or as a partial sum for each
// slice of K, and a tile that would reach past the edge is moved back to overlap its neighbour.
//
// The launcher defines MAX_ROWS, MAX_PANELS, STAGES, RING_BYTES, and WGMMA(a, b, accumulate), a wgmma into `acc`.

#include "hopper.cuh"

constexpr int PANEL_BYTES = 128;  // a panel is this much of each row, along K
constexpr int CONSUMER_WARPS = 16;

struct WorkTile {
  int first_group, split, first_step, end_step;
};

// A pipeline stage holds one step along K: the weights as [groups, 2, panels, 8 rows], then x as [panels, MAX_ROWS].
// A small tile has small stages, and needs more of them to keep the memory busy. So the ring has up to STAGES of them.
struct Problem {
  int rows, width, groups, panels, k_steps, split_k, stages, stage_bytes;

  INLINE u32 stage(u32 smem, u32 n) const { return smem + n % STAGES * stage_bytes; }
  INLINE u32 next(u32 n) const { return n + 1 + (n % STAGES + 1 == stages ? STAGES - stages : 0); }
  INLINE int weight_bytes() const { return groups * 16 * panels * PANEL_BYTES; }
  INLINE u32 x_panel(u32 stage, int panel) const { return stage + weight_bytes() + panel * MAX_ROWS * PANEL_BYTES; }
  INLINE int consumer_warps() const { return (groups + 3) / 4 * 4; }  // whole warpgroups
  INLINE int size() const { return (width / 8 + groups - 1) / groups * split_k; }

  INLINE WorkTile operator[](int index) const {
    const int split = index % split_k;
    return {min(index / split_k * groups, width / 8 - groups), split, split * k_steps / split_k,
            (split + 1) * k_steps / split_k};
  }
};

INLINE void producer(const TensorMap& x, const TensorMap& weights, const Problem& problem, u32 smem,
                     Pipeline<STAGES> pipeline) {
  const auto stage = [&](u32 n) { return problem.stage(smem, n); };
  const auto load_weights = [&](int first_group, int step, u32 n) {
    pipeline.producer_acquire(n);
    pipeline.producer_expect(n, problem.weight_bytes() + problem.panels * problem.rows * PANEL_BYTES);
    tma_load_groups(stage(n), weights, step * problem.panels, first_group, pipeline.full_barrier(n), evict_first());
  };

  // No kernel writes the weights, so they can be loading while the kernel before this one ends.
  const WorkTile first_tile = problem[blockIdx.x];
  const int prefetched = min(problem.stages, first_tile.end_step - first_tile.first_step);
  for (int n = 0; n < prefetched; ++n) load_weights(first_tile.first_group, first_tile.first_step + n, n);
  prefetch_map(x);
  pdl_wait();

  u32 n = 0;
  for (int index = blockIdx.x; index < problem.size(); index += gridDim.x) {
    const WorkTile tile = problem[index];
    for (int step = tile.first_step; step < tile.end_step; ++step, n = problem.next(n)) {
      if (n >= prefetched) load_weights(tile.first_group, step, n);
      for (int panel = 0; panel < problem.panels; ++panel)
        tma_load(problem.x_panel(stage(n), panel), x, (step * problem.panels + panel) * PANEL_BYTES, 0,
                 pipeline.full_barrier(n), evict_normal());
    }
  }
}

// The warp holds a matrix of 8 x 8, a thread two adjacent elements of a row. This gives the same of its transpose.
INLINE u32 transposed(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// What lies in a stage beyond the tile's groups, or beyond x's rows, is multiplied too. Those results are not stored.
template <int PANELS = 1>
INLINE void consumer(const Problem& problem, int warp, int gated, const unsigned short* bias, unsigned short* out,
                     u32 smem, Pipeline<STAGES> pipeline) {
  if constexpr (PANELS < MAX_PANELS)  // with a constant, a stage's MMAs are all issued before any is waited for
    if (problem.panels > PANELS) return consumer<PANELS + 1>(problem, warp, gated, bias, out, smem, pipeline);
  const int lane = threadIdx.x % 32, eight_rows = 8 * PANELS * PANEL_BYTES;
  pdl_wait();
  u32 n = 0;
  for (int index = blockIdx.x; index < problem.size(); index += gridDim.x) {
    const WorkTile tile = problem[index];
    unsigned short biases[2] = {};
    if (const int output = (tile.first_group + warp) * 8 + lane / 4; bias && tile.split == 0 && warp < problem.groups)
      biases[0] = bias[output], biases[1] = bias[problem.width + output];
    float acc[MAX_ROWS / 2] = {};
    for (int step = tile.first_step; step < tile.end_step; ++step, n = problem.next(n)) {
      const u32 stage = problem.stage(smem, n);
      pipeline.consumer_wait(n);
      wgmma_fence();
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        const u64 a = smem_descriptor(stage + warp / 4 * 8 * eight_rows + panel * 8 * PANEL_BYTES, 16, eight_rows);
        const u64 b = smem_descriptor(problem.x_panel(stage, panel));
#pragma unroll
        for (int i = 0; i < PANEL_BYTES / 32; ++i) WGMMA(a + 2 * i, b + 2 * i, 1);
      }
      wgmma_commit();
      wgmma_wait<0>(acc);
      if (lane == 0) pipeline.consumer_release(n);
    }
    if (warp >= problem.groups) continue;

    // A thread has one output of each half, for two rows in every eight of x.
    const int stride = gated ? problem.width : 2 * problem.width;
    unsigned short* to = out + (long long)(tile.split * problem.rows + lane / 4) * stride;
    to += (tile.first_group + warp) * 8 + lane % 4 * 2;
#pragma unroll
    for (int row = 0; row < MAX_ROWS; row += 8, to += 8 * stride) {
      float four[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) four[i] = acc[row / 2 + i] + unpack(biases[i / 2]).x;
      const auto store = [&](int column, float low, float high) {
        const u32 pair = transposed(pack(low, high));
        if (row + lane / 4 < problem.rows) *reinterpret_cast<u32*>(to + column) = pair;
      };
      if (gated) store(0, gated_mul(gated, four[0], four[2]), gated_mul(gated, four[1], four[3]));
      else store(0, four[0], four[1]), store(problem.width, four[2], four[3]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(32 * CONSUMER_WARPS + 32, 1)
    narrow_matmul(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weights,
                  const unsigned short* bias, unsigned short* out, int rows, int width, int groups, int panels,
                  int k_steps, int split_k, int stages, int stage_bytes, int gated) {
  pdl_launch_dependents();
  const u32 smem = shared_memory();
  const Pipeline<STAGES> pipeline{smem + RING_BYTES};
  const Problem problem{rows, width, groups, panels, k_steps, split_k, stages, stage_bytes};
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (threadIdx.x == 0) pipeline.init(problem.consumer_warps());
  if (threadIdx.x == 32 * CONSUMER_WARPS) prefetch_map(weights);
  __syncthreads();
  if (warp < problem.consumer_warps()) consumer(problem, warp, gated, bias, out, smem, pipeline);
  else if (threadIdx.x == 32 * CONSUMER_WARPS) producer(x, weights, problem, smem, pipeline);
}
