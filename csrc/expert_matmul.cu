// One of the experts' two matmuls on Hopper. workers/kernels/hopper/expert_matmul.py launches it.
//
// expert_tiles.cuh explains pairs and blocks. A tile is one block times 128 * MMAS rows of the expert's weights.
//
// The weights are wgmma's A operand and the pairs are B, which may have any multiple of 16 rows. So a block pays for
// little padding, however few pairs it has. The kernel is persistent and warp-specialised: one thread loads the weights
// with TMA, two warps gather the rows of x, and two warpgroups multiply.
//
// The launcher defines GATED, ACTIVATE (silu_mul or gelu_mul), MAX_ROWS, MMAS, STAGES, MAX_EXPERTS, and
// WGMMA(a, b, accumulate), which is a wgmma into `acc` for the template argument ROWS.

#include "expert_tiles.cuh"

constexpr int K_BYTES = 128;  // of each row, in a stage
// A stage holds the weights as [MMAS, 8 warps, 2 halves, 8 rows], and then MAX_ROWS rows of x.
constexpr int MMA_BYTES = 128 * K_BYTES, X_OFFSET = MMAS * MMA_BYTES, STAGE_BYTES = X_OFFSET + MAX_ROWS * K_BYTES;
// TMA orders the weights' rows so that a thread's results for a pair are this many adjacent outputs.
constexpr int RUN = GATED ? MMAS : 2 * MMAS, TILE_OUTPUTS = 64 * RUN;
constexpr int GATHER_THREADS = 64;

// If the last tile was moved back by half its outputs or more, the first warpgroup's are all its neighbour's too.
INLINE bool is_half(WorkTile tile) { return u32(tile.first_output % TILE_OUTPUTS - 1) < TILE_OUTPUTS / 2; }

// The box of `half_weights` has only one warpgroup's rows.
INLINE void load_weights(const TensorMap& weights, const TensorMap& half_weights, const TileScheduler& scheduler,
                         int k_steps, u32 smem, Pipeline<STAGES> pipeline) {
  u32 n = 0;
  scheduler.for_each([&](WorkTile tile) {
    const int first_warp = (tile.expert * (GATED ? 2 : 1) * scheduler.width + tile.first_output) / (8 * RUN);
    const u64 policy = tile.is_only_block ? evict_first() : evict_normal();
    const int half = is_half(tile);
    for (int step = 0; step < k_steps && threadIdx.x % 32 == 0; ++step, ++n) {
      pipeline.producer_acquire(n);
      pipeline.producer_expect(n, X_OFFSET >> half);
      for (int mma = 0; mma < MMAS; ++mma)  // a later row of the weights is reached as panels beyond the first's end
        tma_load_groups(smem + n % STAGES * STAGE_BYTES + mma * MMA_BYTES + half * MMA_BYTES / 2,
                        half ? half_weights : weights, mma * RUN / MMAS * k_steps + step, first_warp + 4 * half,
                        pipeline.full_barrier(n), policy);
    }
    __syncwarp();
  });
}

// Eight threads copy a row's part of a stage, and swizzle it as TMA would.
INLINE void gather(const char* x, const int* x_rows, const TileScheduler& scheduler, int k_steps, u32 smem,
                   Pipeline<STAGES> pipeline) {
  const int row = threadIdx.x % GATHER_THREADS / 8, chunk = threadIdx.x % 8, row_bytes = k_steps * K_BYTES;
  pdl_wait();
  u32 n = 0;
  scheduler.for_each([&](WorkTile tile) {
    u32 offsets[MAX_ROWS / 8];
#pragma unroll
    for (int i = 0; i < MAX_ROWS / 8; ++i) {
      const int pair = tile.first_pair + min(8 * i + row, tile.rows - 1);
      offsets[i] = u32(GATED ? __ldcg(x_rows + pair) : pair) * row_bytes;
    }
    const int rows_left = tile.rows - row;
    for (int step = 0; step < k_steps; ++step, ++n) {
      u32 to = smem + n % STAGES * STAGE_BYTES + X_OFFSET + row * K_BYTES + (chunk ^ row) * 16;
      const char* from = x + step * K_BYTES + chunk * 16;
      asm volatile("" : "+l"(from), "+r"(to));  // or the compiler works out both addresses afresh for each row
      pipeline.producer_acquire(n);
#pragma unroll
      for (int i = 0; i < MAX_ROWS / 8; ++i)
        if (8 * i < rows_left)
          asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to + 8 * i * K_BYTES), "l"(from + offsets[i])
                       : "memory");
      asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(pipeline.full_barrier(n)) : "memory");
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

template <int ROWS>
INLINE void wgmma(float (&acc)[ROWS / 2], u64 a, u64 b, int accumulate) {
  WGMMA(a, b, accumulate);
}

// A predicate, and not a branch, which would keep the compiler from knowing that the warp stays together.
INLINE void store_run(unsigned short* to, uint2 run, bool in_bounds) {
#define STORE(text, ...) \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p " text "; }" ::"r"(int(in_bounds)), "l"(to), __VA_ARGS__)
  if (RUN == 1) STORE("st.global.b16 [%1], %2", "h"((unsigned short)run.x));
  else if (RUN == 2) STORE("st.global.b32 [%1], %2", "r"(run.x));
  else STORE("st.global.v2.b32 [%1], {%2, %3}", "r"(run.x), "r"(run.y));
}

// Runs the tile with the fewest ROWS that hold it. What lies in a stage beyond its rows is multiplied, but not stored.
template <int ROWS = 16>
INLINE void multiply(WorkTile tile, int k_steps, int width, unsigned short* out, u32 smem, Pipeline<STAGES> pipeline,
                     u32& n) {
  if constexpr (ROWS < MAX_ROWS)
    if (tile.rows > ROWS) return multiply<ROWS + 16>(tile, k_steps, width, out, smem, pipeline, n);
  const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
  float acc[MMAS][ROWS / 2] = {};  // without a value, the registers of every ROWS would count as live at once
  for (int step = 0; step < k_steps; ++step, ++n) {
    const u32 stage = smem + n % STAGES * STAGE_BYTES;
    const u64 a = smem_descriptor(stage + warp / 4 * 64 * K_BYTES), b = smem_descriptor(stage + X_OFFSET);
    pipeline.consumer_wait(n);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");  // cp.async does not write through wgmma's proxy
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < K_BYTES / 32; ++i)
#pragma unroll
      for (int mma = 0; mma < MMAS; ++mma)
        wgmma<ROWS>(acc[mma], a + mma * MMA_BYTES / 16 + 2 * i, b + 2 * i, i > 0 || step > 0);
    wgmma_commit();
    wgmma_wait<1>();
    if (step > 0 && lane == 0) pipeline.consumer_release(n - 1);
  }
  wgmma_wait<0>(acc[0]), fence_operand(acc[MMAS - 1]);
  if (lane == 0) pipeline.consumer_release(n - 1);

  out += (long long)(tile.first_pair + lane % 4 * 2) * width + tile.first_output + (warp * 8 + lane / 4) * RUN;
#pragma unroll
  for (int i = 0; i < ROWS / 4; ++i) {  // a thread has two pairs in every eight
    const int row = i / 2 * 8 + i % 2, at = i / 2 * 4 + i % 2;
    const float *first = acc[0] + at, *last = acc[MMAS - 1] + at;
    const uint2 run = GATED ? uint2{pack(ACTIVATE(first[0], first[2]), ACTIVATE(last[0], last[2]))}
                            : uint2{pack(first[0], first[2]), pack(last[0], last[2])};
    store_run(out + row * width, run, row < ROWS - 16 || row + lane % 4 * 2 < tile.rows);
  }
}

INLINE void skip(int k_steps, Pipeline<STAGES> pipeline, u32& n) {
  for (int step = 0; step < k_steps; ++step, ++n) {
    pipeline.consumer_wait(n);
    __syncwarp();
    if (threadIdx.x % 32 == 0) pipeline.consumer_release(n);
  }
}

// With GATED, x has a row for each token, and `x_rows` has each pair's. Otherwise x is the first matmul's output.
extern "C" __global__ void __launch_bounds__(384, 1)
    expert_matmul(const __grid_constant__ TensorMap weights, const __grid_constant__ TensorMap half_weights,
                  const char* x, const int* x_rows, const int2* ranges, unsigned short* out, int experts, int width,
                  int k_steps) {
  __shared__ int block_ends[MAX_EXPERTS];
  const u32 smem = shared_memory();
  const Pipeline<STAGES> pipeline{smem + STAGES * STAGE_BYTES};
  const TileScheduler scheduler{ranges, block_ends, experts, width, TILE_OUTPUTS};
  if (threadIdx.x == 0) pipeline.init(8, 1 + GATHER_THREADS), prefetch_map(weights);
  // The second matmul starts only after the first has waited for the sorting. So it may read `ranges`, and begin to
  // load its weights, without waiting itself.
  if (GATED) pdl_wait();
  pdl_launch_dependents();
  scheduler.count_blocks();
  const int warp = uniform(threadIdx.x / 32);
  if (warp >= 8) {
    warpgroup_reg_dealloc();
    if (warp < 8 + GATHER_THREADS / 32) gather(x, x_rows, scheduler, k_steps, smem, pipeline);
    else if (warp == 11) load_weights(weights, half_weights, scheduler, k_steps, smem, pipeline);
  } else {
    warpgroup_reg_alloc();
    pdl_wait();
    u32 n = 0;
    scheduler.for_each([&](WorkTile tile) {
      if (uniform(warp < 4 && is_half(tile))) skip(k_steps, pipeline, n);
      else multiply(tile, k_steps, width, out, smem, pipeline, n);
    });
  }
}
