// x @ weights.T on Hopper, for 128 rows of x or more. workers/kernels/hopper/tiled_matmul.py launches it.
//
// The product has two halves, each `width` columns wide. It is written in one of two ways:
// - Gated: activation(first half) * second half.
// - Split-K, where there are too few tiles to fill the GPU: one partial sum for each slice of K.
//
// The kernel is persistent and warp-specialised. A tile has 128 rows and TILE_N columns of each half. One producer
// thread loads, and two consumer warpgroups multiply 64 rows each. The two blocks of a cluster take tiles that have one
// operand in common, and each multicasts half of it; without that, L2 could not keep up. A tile that would reach past
// an edge is moved back to overlap its neighbour, because TMA is slow beyond a tensor's bounds.
//
// The launcher defines TILE_N, STAGES, and WGMMA(a, b, accumulate), a wgmma into `acc`.

#include "hopper.cuh"

constexpr int K_BYTES = 128;  // of each row, in a stage
constexpr int GROUP_M = 16;   // rows of tiles whose x stays in L2 while the weights stream past
constexpr int X_BYTES = 128 * K_BYTES, STAGE_BYTES = X_BYTES + 2 * TILE_N * K_BYTES;

struct WorkTile {
  int row, column, split, first_step, end_step;  // a step is K_BYTES along K
};

// Numbers the work in pairs of tiles, one tile for each block of a cluster.
struct TileScheduler {
  int rows, width, k_steps, split_k, pairs_m, pairs_n;
  bool same_weights;  // otherwise a pair's tiles have the same rows of x

  INLINE TileScheduler(int rows, int width, int k_steps, int split_k)
      : rows(rows), width(width), k_steps(k_steps), split_k(split_k) {
    pairs_m = (rows + 127) / 128, pairs_n = (width + TILE_N - 1) / TILE_N;
    same_weights = pairs_m % 2 == 0;
    if (same_weights) pairs_m /= 2;
    else pairs_n = (pairs_n + 1) / 2;
  }

  INLINE int size() const { return pairs_m * pairs_n * split_k; }

  // This block's tile of the pair with that index.
  INLINE WorkTile operator[](int index) const {
    const int group_m = same_weights ? GROUP_M / 2 : GROUP_M, rank = blockIdx.x % 2;
    const int pair = index / split_k, split = index % split_k;
    const int first_m = pair / (group_m * pairs_n) * group_m, height = min(group_m, pairs_m - first_m);
    const int in_group = pair - first_m * pairs_n;
    int m = first_m + in_group % height, n = in_group / height;
    if (same_weights) m = 2 * m + rank;
    else n = 2 * n + rank;
    return {min(m * 128, rows - 128), min(n * TILE_N, width - TILE_N), split, split * k_steps / split_k,
            (split + 1) * k_steps / split_k};
  }
};

// Loads an operand's two halves, which begin at the rows `first` and `first + distance`. If both blocks of the cluster
// need the operand, each loads one half for both.
INLINE void load_operand(const TensorMap& map, int step, int first, int distance, u32 to, int half_bytes, u32 barrier,
                         bool multicast, u64 policy) {
  const int rank = blockIdx.x % 2;
  if (multicast)
    return tma_load_multicast(to + rank * half_bytes, map, step * K_BYTES, first + rank * distance, barrier, policy);
  for (int half = 0; half < 2; ++half)
    tma_load(to + half * half_bytes, map, step * K_BYTES, first + half * distance, barrier, policy);
}

INLINE void producer(const TensorMap& x, const TensorMap& weights, const TileScheduler& scheduler, u32 smem,
                     Pipeline<STAGES> pipeline) {
  const u64 x_policy = evict_normal(), weight_policy = scheduler.pairs_m == 1 ? evict_first() : x_policy;
  const auto load_weights = [&](int column, int step, u32 n) {
    pipeline.producer_acquire(n);
    pipeline.producer_expect(n, STAGE_BYTES);
    const u32 to = smem + n % STAGES * STAGE_BYTES + X_BYTES;
    load_operand(weights, step, column, scheduler.width, to, TILE_N * K_BYTES, pipeline.full_barrier(n),
                 scheduler.same_weights, weight_policy);
  };

  // No kernel writes the weights, so they can be loading while the kernel before this one ends.
  const WorkTile first_tile = scheduler[blockIdx.x / 2];
  const int prefetched = min(STAGES, first_tile.end_step - first_tile.first_step);
  for (int n = 0; n < prefetched; ++n) load_weights(first_tile.column, first_tile.first_step + n, n);
  prefetch_map(x);
  pdl_wait();

  u32 n = 0;
  for (int index = blockIdx.x / 2; index < scheduler.size(); index += gridDim.x / 2) {
    const WorkTile tile = scheduler[index];
    for (int step = tile.first_step; step < tile.end_step; ++step, ++n) {
      if (n >= prefetched) load_weights(tile.column, step, n);
      load_operand(x, step, tile.row, 64, smem + n % STAGES * STAGE_BYTES, X_BYTES / 2, pipeline.full_barrier(n),
                   !scheduler.same_weights, x_policy);
    }
  }
}

// A thread's share of a finished tile: two columns in every eight, of two rows that are 8 apart. It is stored in
// strips, each of which is 16 columns of the upper or the lower row. It is rounded to 16 bits before the activation, as
// it would be after cuBLAS, because the registers have no room for more.
struct Epilogue {
  static constexpr int STRIPS = TILE_N / 8;

  uint2 halves[STRIPS][2];
  unsigned short* origin;  // the tile's first column, in the thread's upper row of the output

  INLINE void take(const float (&acc)[TILE_N]) {
#pragma unroll
    for (int i = 0; i < 2 * STRIPS; ++i) {
      const int j = i / 2 * 8 + i % 2 * 2;
      halves[i % STRIPS][i / STRIPS] = {pack(acc[j], acc[j + 1]), pack(acc[j + 4], acc[j + 5])};
    }
  }

  INLINE void store(int strip, int column, int stride, uint2 values) const {
    store_strip(origin + column + strip % 2 * 8 * stride + strip / 2 * 16, values.x, values.y);
  }

  INLINE void store_gated(int strip, int width, int gated) const {
    const auto activate = [&](u32 gates, u32 ups) {
      return pack(gated_mul(gated, unpack(gates).x, unpack(ups).x), gated_mul(gated, unpack(gates).y, unpack(ups).y));
    };
    const uint2 gates = halves[strip][0], ups = halves[strip][1];
    store(strip, 0, width, {activate(gates.x, ups.x), activate(gates.y, ups.y)});
  }

  INLINE void store_halves(int strip, int width) const {
    store(strip, 0, 2 * width, halves[strip][0]), store(strip, width, 2 * width, halves[strip][1]);
  }
};

// In FP8, each row of x and each row of the weights has a scale.
struct Scales {
  const float *x, *weights;

  INLINE void apply(float (&acc)[TILE_N], int row, int column, int width) const {
    row += threadIdx.x % 32 / 4, column += threadIdx.x % 4 * 2;
    const float upper = __ldcg(x + row), lower = __ldcg(x + row + 8);
#pragma unroll
    for (int i = 0; i < TILE_N; i += 4) {
      const float2 two =
          __ldg(reinterpret_cast<const float2*>(weights + column + 2 * i % TILE_N + 2 * i / TILE_N * width));
      acc[i] *= upper * two.x, acc[i + 1] *= upper * two.y, acc[i + 2] *= lower * two.x, acc[i + 3] *= lower * two.y;
    }
  }
};

// The tensor cores would be idle during a tile's activation and its stores. So a gated tile's epilogue overlaps the
// next tile's mainloop: the tile waits in registers, and each of the next one's first steps stores one strip of it.
INLINE void consumer(const TileScheduler& scheduler, Scales scales, int gated, unsigned short* out, u32 smem,
                     Pipeline<STAGES> pipeline) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  pdl_wait();
  Epilogue epilogue;
  u32 n = 0;
  for (int index = blockIdx.x / 2, pending_strips = 0; index < scheduler.size(); index += gridDim.x / 2) {
    const WorkTile tile = scheduler[index];
    float acc[TILE_N];
    const auto mma_step = [&](int step) {
      const u32 stage = smem + n % STAGES * STAGE_BYTES;
      const u64 a = smem_descriptor(stage + warp / 4 * (X_BYTES / 2)), b = smem_descriptor(stage + X_BYTES);
      pipeline.consumer_wait(n);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < K_BYTES / 32; ++i) WGMMA(a + 2 * i, b + 2 * i, int(i > 0 || step > 0));
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0 && lane < 2) pipeline.consumer_release(n - 1, lane);
      ++n;
    };
    if (pending_strips) {
#pragma unroll
      for (int step = 0; step < Epilogue::STRIPS; ++step) {
        if (step < scheduler.k_steps) mma_step(step);
        epilogue.store_gated(step, scheduler.width, gated);
      }
    }
    for (int step = pending_strips; step < tile.end_step - tile.first_step; ++step) mma_step(step);
    wgmma_wait<0>(acc);
    if (lane < 2) pipeline.consumer_release(n - 1, lane);
    if (FP8) scales.apply(acc, tile.row + 16 * warp, tile.column, scheduler.width);
    const long long row = tile.split * scheduler.rows + tile.row + 16 * warp + lane / 4;
    epilogue.take(acc), epilogue.origin = out + row * (gated ? 1 : 2) * scheduler.width + tile.column;
    if (gated) {
      pending_strips = Epilogue::STRIPS;
    } else {
#pragma unroll
      for (int strip = 0; strip < Epilogue::STRIPS; ++strip) epilogue.store_halves(strip, scheduler.width);
    }
  }
  if (gated) {
#pragma unroll
    for (int strip = 0; strip < Epilogue::STRIPS; ++strip) epilogue.store_gated(strip, scheduler.width, gated);
  }
}

extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
    tiled_matmul(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weights, unsigned short* out,
                 const float* x_scales, const float* weight_scales, int rows, int width, int k_steps, int split_k,
                 int gated) {
  pdl_launch_dependents();
  const u32 smem = shared_memory();
  const Pipeline<STAGES> pipeline{smem + STAGES * STAGE_BYTES};
  const TileScheduler scheduler(rows, width, k_steps, split_k);
  if (threadIdx.x == 0) pipeline.init(16);  // the consumer warps of both blocks
  if (threadIdx.x == 256) prefetch_map(weights);
  cluster_sync();
  if (threadIdx.x >= 256) {
    warpgroup_reg_dealloc();
    if (threadIdx.x == 256) producer(x, weights, scheduler, smem, pipeline);
    __syncwarp();
    cluster_sync();
  } else {
    warpgroup_reg_alloc();
    consumer(scheduler, {x_scales, weight_scales}, gated, out, smem, pipeline);
    __syncwarp();
    cluster_sync();  // this block must not exit while the other may still arrive on its barriers
  }
}
