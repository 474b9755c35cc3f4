// Split-KV decode attention on Hopper. workers/kernels/hopper/decode.py launches it. It takes the same tables as
// `split_kv_kernel` in workers/kernels/triton_ops/decode_attention.py, which defines the terms.
//
// A block works through one partition. Its producer warp copies whole tokens, with all their heads, because memory
// serves long reads best. Each consumer warp attends with one KV head. The MMAs are transposed: tokens are the rows,
// and the KV head's queries are the columns, in tiles of 8.
//
// If MAX_RUN is more than 1, it takes the tables of `split_kv_drafts_kernel` in workers/speculation/attention_gpu.py
// instead, and the columns are the heads of up to that many tokens.
//
// If three tiles of whole tokens would not fit an SM, the KV heads are divided into PARTS, and each partition has a
// block for each part.
//
// The launcher defines HEADS, KV_HEADS, PARTS, DIM, MAX_RUN, STAGES, SCALE (which includes log2(e)), SLOT_TOKENS, and
// ADJUSTS_SCORES. Unless that is 1, the kernel ignores its `Scores`.

#if FP8
#define MMA_DTYPE "f16"  // the hardware converts FP8 only to float16
#endif
#include "hopper.cuh"
#include "segments.cuh"

constexpr int TILE = 16, GROUP = HEADS / KV_HEADS;  // tokens in a stage, and query heads for each KV head
constexpr int HEAD_BYTES = FP8 ? DIM : 2 * DIM;
constexpr int WARPS = KV_HEADS / PARTS;          // the consumers, one for each of the block's KV heads
constexpr int TOKEN_BYTES = WARPS * HEAD_BYTES;  // of K, and again of V
// In a stage, a token has its K, its V and 128 bytes of padding, with which the swizzle puts eight tokens in different
// banks. 16 bytes of padding would do that with no swizzle, but copies are slower unless they are aligned to 128 bytes.
constexpr int PITCH = 2 * TOKEN_BYTES + 128;
constexpr int STAGE_BYTES = TILE * PITCH;

constexpr int COLUMN_TILES = (MAX_RUN * GROUP + 7) / 8;

struct RunSegment : Segment {
#if MAX_RUN > 1
  int queries, partials, is_last;
#else
  static constexpr int queries = 1, partials = 0, is_last = 0;
#endif

  INLINE int end_for(int nth) const { return end + is_last * min(nth, queries - 1); }
  INLINE int last_end() const { return end_for(MAX_RUN - 1); }
};

struct Scores {
  const float* sinks;  // or null. They count only for a whole request; the merge adds them for the others.
  float softcap;       // or 0
};

INLINE u32 swizzled(u32 address) { return address ^ address >> 3 & 0x70; }

// The map's box is the block's part of one token's bytes, in rows of 128.
INLINE int first_row_of_part() { return blockIdx.x % PARTS * (TOKEN_BYTES / 128); }

INLINE void tma_load_token(u32 to, const TensorMap& map, int token, u32 barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {0, %2, %3}], [%4], %5;"
      :
      : "r"(to), "l"(&map), "r"(first_row_of_part()), "r"(token), "r"(barrier), "l"(policy)
      : "memory");
}

INLINE void prefetch_token(const TensorMap& map, int token) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {0, %1, %2}];"
               :
               : "l"(&map), "r"(first_row_of_part()), "r"(token)
               : "memory");
}

#define LDMATRIX(modifier, a, address)                                                     \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])                            \
               : "r"(address)                                                              \
               : "memory")

INLINE u32 transposed(u32 pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// If a token's K and V are `adjacent` in memory, the keys' box has both. That halves the copies, each of which takes
// about 40 ns to start.
INLINE void producer(const TensorMap& keys, const TensorMap& values, bool adjacent, const RunSegment* next,
                     const RunSegment* end, Waits waits, u32 smem, Pipeline<STAGES> pipeline) {
  const int lane = threadIdx.x % 32;
  const u64 policy = evict_first();
  for (u32 n = 0; next < end; ++next) {
    const RunSegment segment = *next;
    for (int start = segment.start; start < segment.last_end(); start += TILE, ++n) {
      // A short tile repeats its last token: what lies beyond may be unmapped, and what the stage held may be NaN.
      const int token = segment.req_id * SLOT_TOKENS + min(start + lane % TILE, segment.last_end() - 1);
      if (waits == ALL || (waits == LAST_TOKENS && start + TILE >= segment.end)) {
        // L2 may fetch a tile early, since it sees the writes that follow. A short context then waits for no memory.
        if (n == 0 && (lane < TILE || !adjacent)) prefetch_token(lane < TILE ? keys : values, token);
        pdl_wait();
      }
      pipeline.producer_acquire(n);
      if (lane == 0) pipeline.producer_expect(n, 2 * TILE * TOKEN_BYTES);
      __syncwarp();
      const u32 to = smem + n % STAGES * STAGE_BYTES + lane % TILE * PITCH;
      if (lane < TILE) tma_load_token(to, keys, token, pipeline.full_barrier(n), policy);
      else if (!adjacent) tma_load_token(to + TOKEN_BYTES, values, token, pipeline.full_barrier(n), policy);
    }
  }
}

// The attention of one tile of columns, so far. A thread has the columns 2 * (lane % 4) and the next. Its rows are
// lane / 4 and lane / 4 + 8, which are tokens in the scores and dimensions in the output.
struct Columns {
  int first;
  u32 queries[DIM / 8], p[2];  // P is for the stage's first eight tokens, and for its last eight
  float row_max[2], row_sum[2], acc[DIM / 16][4];

  INLINE void start(const RunSegment& segment, int first_column, int kv_head, const u32* q) {
    const int lane = threadIdx.x % 32, column = first_column + lane / 4, nth = column / GROUP;
    *this = {first_column};
    row_max[0] = row_max[1] = __int_as_float(0xff800000);
    q += ((segment.row + nth) * HEADS + kv_head * GROUP + column % GROUP) * (DIM / 2);
#pragma unroll
    for (int i = 0; i < DIM / 8; ++i) {  // in FP8, a thread gets four adjacent dimensions of K, so Q must match
      const int pair = i / 2 * 8 + (FP8 ? lane % 4 * 2 + i % 2 : i % 2 * 4 + lane % 4);
      queries[i] = nth < segment.queries ? __ldcg(q + pair) : 0;
      if (FP8) queries[i] = pack_for_mma(unpack(queries[i]).x, unpack(queries[i]).y);
    }
  }

  INLINE int column(int j) const { return first + threadIdx.x % 4 * 2 + j; }

  INLINE void multiply_keys(const u32 (&k)[HEAD_BYTES / 32][4], float (&scores)[4]) const {
    float qk[2][4] = {};  // the MMAs alternate between two accumulators
#pragma unroll
    for (int i = 0; i < DIM / 16; ++i) {
#if FP8
      const u32 upper = k[i / 2][i % 2 * 2], lower = k[i / 2][i % 2 * 2 + 1];
      const u32 fragment[4] = {upcast_fp8(upper, 0), upcast_fp8(lower, 0), upcast_fp8(upper, 1), upcast_fp8(lower, 1)};
#else
      const u32(&fragment)[4] = k[i];
#endif
      mma(qk[i % 2], fragment, queries[2 * i], queries[2 * i + 1]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] = (qk[0][i] + qk[1][i]) * SCALE;
  }

  // Online softmax, for the stage that begins at the token `start`.
  INLINE void softmax(const RunSegment& segment, int start, float softcap, float (&scores)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (ADJUSTS_SCORES && softcap) scores[i] = capped(scores[i], softcap * LOG2_E);
      const int token = start + threadIdx.x % 32 / 4 + i / 2 * 8;
      if (token >= segment.end_for(column(i % 2) / GROUP)) scores[i] = __int_as_float(0xff800000);
    }
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      float new_max = fmaxf(row_max[j], fmaxf(scores[j], scores[j + 2]));
      for (int offset = 4; offset < 32; offset *= 2) new_max = fmaxf(new_max, __shfl_xor_sync(~0u, new_max, offset));
      const float rescale = fast_exp2(row_max[j] - new_max);
      scores[j] = fast_exp2(scores[j] - new_max), scores[j + 2] = fast_exp2(scores[j + 2] - new_max);
      row_max[j] = new_max, row_sum[j] = row_sum[j] * rescale + scores[j] + scores[j + 2];
#pragma unroll
      for (int i = 0; i < DIM / 16; ++i) acc[i][j] *= rescale, acc[i][j + 2] *= rescale;
    }
    p[0] = transposed(pack_for_mma(scores[0], scores[1])), p[1] = transposed(pack_for_mma(scores[2], scores[3]));
  }

  INLINE void multiply_values(const u32 (&v)[HEAD_BYTES / 32][4]) {
#pragma unroll
    for (int i = 0; i < DIM / 16; ++i) {
#if FP8
      // ldmatrix transposed pairs of FP8, so a register has two dimensions of two tokens. The even dimensions become
      // the fragment's upper rows, and the odd ones its lower rows.
      const u32 left = __byte_perm(v[i / 2][i % 2], 0, 0x3120), right = __byte_perm(v[i / 2][i % 2 + 2], 0, 0x3120);
      const u32 fragment[4] = {upcast_fp8(left, 0), upcast_fp8(left, 1), upcast_fp8(right, 0), upcast_fp8(right, 1)};
#else
      const u32(&fragment)[4] = v[i];
#endif
      mma(acc[i], fragment, p[0], p[1]);
    }
  }

  INLINE void store(const RunSegment& segment, int kv_head, const float* sinks, float* partial_out, float* partial_lse,
                    unsigned short* out) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      for (int offset = 4; offset < 32; offset *= 2) row_sum[j] += __shfl_xor_sync(~0u, row_sum[j], offset);
      const int nth = column(j) / GROUP, head = kv_head * GROUP + column(j) % GROUP;
      const int place =
          (segment.partial < 0 ? segment.row + nth : segment.partial + nth * segment.partials) * HEADS + head;
      if (nth >= segment.queries) continue;
      if (segment.partial >= 0 && lane < 4) partial_lse[place] = row_max[j] + __log2f(row_sum[j]);
      if (ADJUSTS_SCORES && sinks && segment.partial < 0) row_sum[j] += fast_exp2(sinks[head] * LOG2_E - row_max[j]);
      const float inverse_sum = 1 / row_sum[j];
#pragma unroll
      for (int i = 0; i < DIM / 8; ++i) {
        const float result = acc[i / 2][i % 2 * 2 + j] * inverse_sum;
        const int index = place * DIM + i / 2 * 16 + (FP8 ? lane / 4 * 2 + i % 2 : i % 2 * 8 + lane / 4);
        if (segment.partial < 0) out[index] = pack(result, 0);
        else partial_out[index] = result;
      }
    }
  }
};

#define FOR_EACH_COLUMN_TILE _Pragma("unroll") for (int c = 0; c < COLUMN_TILES; ++c)

INLINE void consumer(const RunSegment segment, const u32* q, float* partial_out, float* partial_lse,
                     unsigned short* out, Scores adjust, u32 smem, Pipeline<STAGES> pipeline, u32& n) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, kv_head = blockIdx.x % PARTS * WARPS + warp;
  const u32 key = smem + lane % 16 * PITCH + warp * HEAD_BYTES + lane / 16 * 16;
  const u32 value = smem + (lane % 8 + lane / 16 * 8) * PITCH + TOKEN_BYTES + warp * HEAD_BYTES + lane / 8 % 2 * 16;
  Columns columns[COLUMN_TILES];
  FOR_EACH_COLUMN_TILE columns[c].start(segment, 8 * c, kv_head, q);
  for (int start = segment.start; start < segment.last_end(); start += TILE, ++n) {
    const u32 stage = n % STAGES * STAGE_BYTES;
    float scores[COLUMN_TILES][4];
    u32 k[HEAD_BYTES / 32][4], v[HEAD_BYTES / 32][4];
    const auto load_values = [&] {
#pragma unroll
      for (int i = 0; i < HEAD_BYTES / 32; ++i) LDMATRIX(".trans", v[i], swizzled(value + 32 * i) + stage);
    };
    pipeline.consumer_wait(n);
#pragma unroll
    for (int i = 0; i < HEAD_BYTES / 32; ++i) LDMATRIX("", k[i], swizzled(key + 32 * i) + stage);
    if (COLUMN_TILES == 1) load_values();
    FOR_EACH_COLUMN_TILE columns[c].multiply_keys(k, scores[c]);
    if (COLUMN_TILES > 1) load_values();  // the registers do not hold K and V at once
    __syncwarp();
    if (lane == 0) pipeline.consumer_release(n);
    FOR_EACH_COLUMN_TILE columns[c].softmax(segment, start, adjust.softcap, scores[c]);
    FOR_EACH_COLUMN_TILE columns[c].multiply_values(v);
  }
  FOR_EACH_COLUMN_TILE columns[c].store(segment, kv_head, adjust.sinks, partial_out, partial_lse, out);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS + 32, 1)
    decode(const __grid_constant__ TensorMap keys, const __grid_constant__ TensorMap values, int adjacent, const u32* q,
           float* partial_out, float* partial_lse, unsigned short* out, const int* partition_starts,
           const RunSegment* segments, Waits waits, const float* sinks, float softcap) {
  pdl_launch_dependents();
  const u32 smem = shared_memory();
  const Pipeline<STAGES> pipeline{smem + STAGES * STAGE_BYTES};
  if (threadIdx.x == 32) prefetch_map(keys), prefetch_map(values);
  partition_starts += blockIdx.x / PARTS;
  const RunSegment *next = segments + partition_starts[0], *end = segments + partition_starts[1];
  if (threadIdx.x == 0) pipeline.init(WARPS);
  __syncthreads();
  if (threadIdx.x >= 32 * WARPS) return producer(keys, values, adjacent, next, end, waits, smem, pipeline);
  if (next < end && waits != NOTHING) pdl_wait();
  for (u32 n = 0; next < end; ++next)
    consumer(*next, q, partial_out, partial_lse, out, {sinks, softcap}, smem, pipeline, n);
  // At least one block must wait. Otherwise this kernel could end, and the next one run, before the previous one ends.
  if (blockIdx.x == gridDim.x - 1) pdl_wait();
}
