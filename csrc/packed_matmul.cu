// x @ weights.T on Hopper for 4-bit weights, dense or of experts. workers/kernels/packed/hopper_matmul.py launches it,
// and workers/kernels/packed/layout.py describes the weights.
//
// The weights are wgmma's A operand, which comes from registers, so they are never written in 16 bits. Each of up to
// four warpgroups widens 64 channels, and the others keep the tensor cores busy meanwhile. The rows of x are B. A
// pipeline stage holds one block of 128 columns. The codes, their scales and x each have a producer warp.
//
// The launcher defines ENCODING, GROUP_SIZE, ACTIVATION, MAX_ROWS, STAGES, STAGE_BYTES, MAX_EXPERTS, which is 0 for a
// dense matrix, and WGMMA(a, b, accumulate), which is a wgmma into `acc` for the template argument ROWS.

#include "expert_tiles.cuh"

enum Encoding { INT4, MXFP4, NVFP4 };
enum Activation { NONE, SILU, GELU, CLAMPED };

constexpr bool GATED = ACTIVATION != NONE;
// A thread has two channels. They are the same one of gate and of up, or else adjacent. gpt-oss's are both.
constexpr int HALVES = ACTIVATION == SILU || ACTIVATION == GELU ? 2 : 1;
constexpr int CONSUMER_WARPS = 16, MAX_CHANNELS = 16 * CONSUMER_WARPS;
constexpr int CHANNEL_BYTES = 64, STEPS = 8;  // of a block; a step is the 16 columns of one wgmma
constexpr int ENTRY_COLUMNS = ENCODING == INT4 ? GROUP_SIZE : 4 * GROUP_SIZE, ENTRIES = 16 * STEPS / ENTRY_COLUMNS;
// A stage holds the codes as [MAX_CHANNELS, CHANNEL_BYTES], x as two panels, and the scales as [ENTRIES, MAX_CHANNELS].
constexpr int X_OFFSET = MAX_CHANNELS * CHANNEL_BYTES, PANEL_BYTES = MAX_ROWS * 128;
constexpr int SCALES_OFFSET = X_OFFSET + 2 * PANEL_BYTES;
// 4-bit floats are widened to their value over 2^64, which saves a multiplication. The epilogue makes up for it.
constexpr float WIDENED_FACTOR = ENCODING == INT4 ? 1 : 0x1p64f;

struct Params {
  const u32* scales;
  const float* channel_scales;
  const unsigned short* bias;  // may be null
  const int* x_rows;           // each pair's row of x, which is then copied row by row; or null
  const int2* ranges;
  unsigned short* out;
  int rows_or_experts, channels, k_blocks, warpgroups, box_rows, split_k, row_stride, split_stride;
  float limit;

  INLINE int width() const { return channels / (1 + GATED); }
  INLINE int tile_outputs() const { return 64 * warpgroups / (1 + GATED); }
  INLINE int first_channel(WorkTile tile) const { return tile.first_output * (1 + GATED) / HALVES; }
  INLINE int first_block(int split) const { return split * k_blocks / split_k; }
};

// Calls `work(tile, split)` for each tile of this thread block. A dense tile has `box_rows` rows.
template <typename Work>
INLINE void for_each_tile(const Params& params, const TileScheduler& scheduler, Work work) {
  if constexpr (MAX_EXPERTS) return scheduler.for_each([&](WorkTile tile) { work(tile, 0); });
  const int rows = params.rows_or_experts, size = params.box_rows, outputs = params.tile_outputs();
  const int tiles_m = (rows + size - 1) / size, tiles_n = (params.width() + outputs - 1) / outputs;
  for (int index = blockIdx.x; index < tiles_m * tiles_n * params.split_k; index += gridDim.x) {
    const int first_output = min(index / tiles_m % tiles_n * outputs, params.width() - outputs);
    work(WorkTile{0, min(index % tiles_m * size, rows - size), size, first_output, tiles_m == 1},
         index / tiles_m / tiles_n);
  }
}

INLINE void bulk_load(u32 to, const void* from, int bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(to), "l"(from), "r"(bytes), "r"(barrier)
               : "memory");
}

// Loads either the codes or the SCALES. No kernel writes them, so they can be loading while the kernel before this one
// ends. A row of the codes' map has two channels, which makes it as wide as the swizzle.
template <bool SCALES>
INLINE void load_weights(const TensorMap& values, const Params& params, const TileScheduler& scheduler, u32 smem,
                         Pipeline<STAGES> pipeline) {
  const int channels = 64 * params.warpgroups / HALVES;  // in one copy
  u32 n = 0;
  for_each_tile(params, scheduler, [&](WorkTile tile, int split) {
    const u64 policy = tile.is_only_block ? evict_first() : evict_normal();
    const u32 first = tile.expert * params.k_blocks + params.first_block(split);
    const u32 end = tile.expert * params.k_blocks + params.first_block(split + 1);
    for (u32 block = first; block < end && threadIdx.x % 32 == 0; ++block, ++n) {
      const u32 stage = smem + n % STAGES * STAGE_BYTES, full = pipeline.full_barrier(n);
      pipeline.producer_acquire(n);
      pipeline.producer_expect(n, HALVES * channels * (SCALES ? 4 * ENTRIES : CHANNEL_BYTES));
      for (int half = 0; half < HALVES; ++half) {
        const u32 channel = params.first_channel(tile) + half * params.width(), slot = half * MAX_CHANNELS / 2;
        if (!SCALES)
          tma_load(stage + slot * CHANNEL_BYTES, values, 0, (block * params.channels + channel) / 2, full, policy);
#pragma unroll 1
        for (int entry = 0; SCALES && entry < ENTRIES; ++entry)
          bulk_load(stage + SCALES_OFFSET + 4 * (entry * MAX_CHANNELS + slot),
                    params.scales + ((block * ENTRIES + entry) * params.channels + channel), 4 * channels, full);
      }
    }
    __syncwarp();
  });
}

// Each lane copies one box of rows. TMA fills what lies beyond x's last column with zeros.
INLINE void load_x(const TensorMap& x, const Params& params, const TileScheduler& scheduler, u32 smem,
                   Pipeline<STAGES> pipeline) {
  const int lane = threadIdx.x % 32, row = lane * params.box_rows;
  pdl_wait();
  u32 n = 0;
  for_each_tile(params, scheduler, [&](WorkTile tile, int split) {
    const int boxes = (tile.rows + params.box_rows - 1) / params.box_rows, end = params.first_block(split + 1);
    const int from =
        params.x_rows && lane < boxes ? __ldcg(params.x_rows + tile.first_pair + row) : tile.first_pair + row;
    for (int block = params.first_block(split); block < end; ++block, ++n) {
      const u32 to = smem + n % STAGES * STAGE_BYTES + X_OFFSET + row * 128;
      pipeline.producer_acquire(n);
      if (lane == 0) pipeline.producer_expect(n, boxes * params.box_rows * 256);
      __syncwarp();
      for (int panel = 0; panel < 2 && lane < boxes; ++panel)
        tma_load(to + panel * PANEL_BYTES, x, (2 * block + panel) * 128, from, pipeline.full_barrier(n),
                 evict_normal());
      __syncwarp();
    }
  });
}

#define PAIR_OPERATION(name)                                     \
  INLINE u32 name##_pairs(u32 a, u32 b) {                        \
    asm(#name ".rn." DTYPE "x2 %0, %0, %1;" : "+r"(a) : "r"(b)); \
    return a;                                                    \
  }
PAIR_OPERATION(add)
PAIR_OPERATION(sub)
PAIR_OPERATION(mul)

// Widens the codes of one channel. The codes' bits are put in a float's places, as in packed/widen.py.
// Unless SCALED, the numbers lack their group's scale.
template <bool SCALED>
struct Widener {
  // In this power of two, the mantissa's last bit counts 1.
  static constexpr u32 POWER = DTYPE[0] == 'b' ? 0x43004300 : 0x64006400;
  u32 entry, factor, offset;

  // Call this before each step of a block, with the address of the channel's first entry.
  INLINE void prepare(int step, u32 entries) {
    if (16 * step % ENTRY_COLUMNS == 0)
      asm volatile("ld.shared.b32 %0, [%1];"
                   : "=r"(entry)
                   : "r"(entries + 16 * step / ENTRY_COLUMNS * 4 * MAX_CHANNELS));
    if (16 * step % GROUP_SIZE) return;
    if (ENCODING == INT4) {
      factor = __byte_perm(entry, 0, 0x1010), offset = add_pairs(__byte_perm(entry, 0, 0x3232), POWER);
      return;
    }
    // A code's bits are its value over 2^126, so the factor is the scale times 2^62. Only bfloat16 has that range.
    const u32 bytes = __byte_perm(entry, 0, 0x4040 + 0x0101 * (16 * step / GROUP_SIZE % 4));
    if (ENCODING == MXFP4) factor = bytes * 128 + 0x1f001f00;
    else factor = mul_pairs(mul_pairs(bytes * 16, 0x7f007f00), 0x5b005b00);  // e4m3's bits are its value over 2^120
  }

  // Two adjacent columns of one of a block's four quarters.
  INLINE u32 operator()(u32 words, int quarter) const {
    if (ENCODING == INT4) {
      u32 number;  // the compiler would use two instructions for the two constants
      asm("lop3.b32 %0, %1, 0xf000f, %2, 0xea;" : "=r"(number) : "r"(words >> 4 * quarter), "r"(POWER));
      number = sub_pairs(number, offset);
      return SCALED ? mul_pairs(number, factor) : number;
    }
    // One multiplication copies the code to the sign's place and the magnitude's, which lie apart.
    const int low = quarter % 2 * 4;
    return mul_pairs((words >> quarter / 2 * 8 & 0xf000f << low) * (0x1040 >> low) & 0x81c081c0, factor);
  }
};

INLINE float activated(float gate, float up, float limit) {
  if (ACTIVATION != CLAMPED) return ACTIVATION == SILU ? silu_mul(gate, up) : gelu_mul(gate, up);
  gate = fminf(gate, limit);
  return gate * sigmoid(1.702f * gate) * (fminf(fmaxf(up, -limit), limit) + 1);
}

// The place among a stage's channels of the one that is this row of the warp's A operand.
INLINE u32 channel_slot(u32 warp, u32 row) {
  return HALVES == 2 ? row / 8 * MAX_CHANNELS / 2 + 8 * warp + row % 8 : 16 * warp + row % 8 * 2 + row / 8;
}

// A predicate, and not a branch, which would keep the compiler from knowing that the warp stays together.
INLINE void store(unsigned short* to, u32 pair, bool in_bounds) {
#define STORE(text, value) \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p " text " [%1], %2; }" ::"r"(int(in_bounds)), "l"(to), value)
  if (GATED) STORE("st.global.b16", "h"((unsigned short)pair));
  else STORE("st.global.b32", "r"(pair));
}

template <int ROWS>
INLINE void epilogue(const Params& params, WorkTile tile, int split, int warp, const float (&acc)[ROWS / 2]) {
  const int lane = threadIdx.x % 32, output = tile.first_output + (8 * warp + lane / 4) * (GATED ? 1 : 2);
  float scale[2], bias[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int channel = HALVES == 2 ? output + i * params.width() : output * (1 + GATED) + i;
    const int at = tile.expert * params.channels + channel;
    scale[i] = __ldg(params.channel_scales + at) * WIDENED_FACTOR;
    bias[i] = params.bias && split == 0 ? unpack(__ldg(params.bias + at)).x : 0;
  }
  unsigned short* out = params.out + (long long)(tile.first_pair + lane % 4 * 2) * params.row_stride;
  out += split * params.split_stride + output;
#pragma unroll
  for (int i = 0; i < ROWS / 4; ++i) {  // a thread has two rows in every eight
    const int row = i / 2 * 8 + i % 2, at = i / 2 * 4 + i % 2;
    const float first = acc[at] * scale[0] + bias[0], second = acc[at + 2] * scale[1] + bias[1];
    store(out + row * params.row_stride, GATED ? pack(activated(first, second, params.limit), 0) : pack(first, second),
          row < ROWS - 16 || row + lane % 4 * 2 < tile.rows);
  }
}

INLINE void load_matrices(u32 (&four)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])
               : "r"(address)
               : "memory");
}

// One warp's 16 channels of a block. It gives the A operand of each step in turn.
template <bool SCALED>
struct WarpBlock {
  u32 words[2][4], entries;
  Widener<SCALED> channels[2];

  INLINE WarpBlock(u32 stage, int warp) {
    // ldmatrix takes the address of one row from each lane. One load has the words of the even steps, or of the odd.
    const u32 lane = threadIdx.x % 32, slot = channel_slot(warp, lane % 16);
    const u32 offset = slot / 2 * 128 + ((slot % 2 * 4 + lane / 16) ^ slot / 2 % 8) * 16;
    load_matrices(words[0], stage + offset), load_matrices(words[1], stage + (offset ^ 32));
    entries = stage + SCALES_OFFSET + 4 * channel_slot(warp, lane / 4);
  }

  INLINE void widen(int step, u32 (&a)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < 2) channels[i].prepare(step, entries + 4 * i * channel_slot(0, 8));
      a[i] = channels[i % 2](words[step % 2][i], step / 2);
    }
  }
};

// These two add the product of a stage to `acc`, or unless SCALED, write it there. For eight rows, mma is the faster,
// since a warp then waits for no other.
template <bool SCALED>
INLINE void multiply_with_mma(WarpBlock<SCALED>& weights, u32 stage, float (&acc)[4]) {
  const u32 lane = threadIdx.x % 32, offset = lane % 8 * 128 + (lane / 8 ^ lane % 8) * 16;
  float sums[2][4] = {};  // the MMAs alternate between two accumulators
#pragma unroll
  for (int step = 0; step < STEPS; step += 2) {
    u32 a[2][4], x[4];
    weights.widen(step, a[0]), weights.widen(step + 1, a[1]);
    load_matrices(x, stage + X_OFFSET + step / 4 * PANEL_BYTES + (offset ^ step % 4 * 32));
    mma(sums[0], a[0], x[0], x[1]), mma(sums[1], a[1], x[2], x[3]);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) acc[i] = (SCALED ? acc[i] + sums[0][i] : sums[0][i]) + sums[1][i];
  __syncwarp();
}

// With up to 64 rows, the registers allow a batch of steps to be widened while the one before it is multiplied. No
// wgmma may be left in flight at the end, or the compiler makes every one wait for the one before.
template <int ROWS, bool SCALED>
INLINE void multiply_with_wgmma(WarpBlock<SCALED>& weights, u32 stage, float (&acc)[ROWS / 2]) {
  constexpr int BATCH = ROWS <= 64 ? 4 : 2;
  const u64 b = smem_descriptor(stage + X_OFFSET);
#pragma unroll
  for (int first = 0; first < STEPS; first += BATCH) {
    u32 a[BATCH][4];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      weights.widen(first + i, a[i]);
#pragma unroll
      for (u32& pair : a[i]) asm volatile("" : "+r"(pair));  // or the compiler may widen after the fence
    }
    wgmma_fence();
#pragma unroll
    for (int step = first; step < first + BATCH; ++step) {
      WGMMA(a[step - first], b + step / 4 * PANEL_BYTES / 16 + step % 4 * 2, int(SCALED || step > 0));
    }
    wgmma_commit();
    if (ROWS > 64 || first + BATCH == STEPS) wgmma_wait<0>(acc);
  }
}

// Runs the tile with the fewest ROWS that hold it. What lies in a stage beyond its rows is multiplied, but not stored.
template <int ROWS = 8>
INLINE void multiply(const Params& params, WorkTile tile, int split, u32 smem, Pipeline<STAGES> pipeline, u32& n) {
  if constexpr (ROWS < MAX_ROWS)
    if (tile.rows > ROWS) return multiply<ROWS + (ROWS < 32 ? 8 : 16)>(params, tile, split, smem, pipeline, n);
  // Widening takes most of the time. If a block is one group, a few rows' sums are cheaper to scale than its weights.
  constexpr bool SCALED = GROUP_SIZE < 16 * STEPS || ROWS > 32;
  const int warp = uniform(threadIdx.x / 32), blocks = params.first_block(split + 1) - params.first_block(split);
  float acc[ROWS / 2] = {}, scaled_sums[ROWS / 2] = {};
  for (int block = 0; block < blocks; ++block, ++n) {
    const u32 stage = smem + n % STAGES * STAGE_BYTES;
    pipeline.consumer_wait(n);
    WarpBlock<SCALED> weights(stage, warp);
    if constexpr (ROWS == 8) multiply_with_mma(weights, stage, acc);
    else multiply_with_wgmma<ROWS>(weights, stage, acc);
    if (threadIdx.x % 32 == 0) pipeline.consumer_release(n);
#pragma unroll
    for (int i = 0; !SCALED && i < ROWS / 2; ++i)
      scaled_sums[i] += acc[i] * unpack(weights.channels[i / 2 % 2].entry).x;
  }
  if constexpr (SCALED) epilogue<ROWS>(params, tile, split, warp, acc);
  else epilogue<ROWS>(params, tile, split, warp, scaled_sums);
}

extern "C" __global__ void __launch_bounds__(32 * CONSUMER_WARPS + 128, 1)
    packed_matmul(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap values, const u32* scales,
                  const float* channel_scales, const unsigned short* bias, const int* x_rows, const int2* ranges,
                  unsigned short* out, int rows_or_experts, int channels, int k_blocks, int warpgroups, int box_rows,
                  int split_k, int row_stride, int split_stride, float limit) {
  __shared__ int block_ends[MAX_EXPERTS ? MAX_EXPERTS : 1];
  const Params params{scales,   channel_scales,  bias,       x_rows,       ranges,
                      out,      rows_or_experts, channels,   k_blocks,     warpgroups,
                      box_rows, split_k,         row_stride, split_stride, limit};
  const u32 smem = shared_memory();
  const Pipeline<STAGES> pipeline{smem + STAGES * STAGE_BYTES};
  const TileScheduler scheduler{ranges, block_ends, rows_or_experts, params.width(), params.tile_outputs()};
  if (threadIdx.x == 0) pipeline.init(4 * warpgroups, 3), prefetch_map(values), prefetch_map(x);
  if (MAX_EXPERTS && GATED) pdl_wait();  // for `ranges`; expert_matmul.cu says why the second matmul need not wait
  pdl_launch_dependents();
  if (MAX_EXPERTS) scheduler.count_blocks();
  else __syncthreads();
  const int warp = uniform(threadIdx.x / 32);
  if (warp >= CONSUMER_WARPS) {
    if (MAX_ROWS > 64) asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    if (warp == CONSUMER_WARPS) load_weights<false>(values, params, scheduler, smem, pipeline);
    else if (warp == CONSUMER_WARPS + 1) load_weights<true>(values, params, scheduler, smem, pipeline);
    else if (warp == CONSUMER_WARPS + 2) load_x(x, params, scheduler, smem, pipeline);
  } else {
    if (MAX_ROWS > 64) asm volatile("setmaxnreg.inc.sync.aligned.u32 112;");
    u32 n = 0;
    if (warp < 4 * warpgroups)
      for_each_tile(params, scheduler,
                    [&](WorkTile tile, int split) { multiply(params, tile, split, smem, pipeline, n); });
  }
}
