// Decode attention on Hopper, for the tables of workers/attention/decode_plan.py.
// workers/kernels/hopper/decode.py launches it.
//
// A block is a lane. One warp copies whole tokens, with all their heads, as memory serves long reads best; each other
// warp attends with one KV head. Tokens are the rows of its matmuls, and the head's queries, at most 8, the columns.
//
// Defined by the launcher: HEADS, KV_HEADS, DIM, STAGES, SCALE, and SLOT, a slot's tokens.

#if FP8
#define FACTOR "f16"  // which the chip widens FP8 to
#endif
#include "hopper.cuh"

constexpr int TILE = 16, GROUP = HEADS / KV_HEADS;
constexpr int HEAD_BYTES = FP8 ? DIM : 2 * DIM, PLANE = KV_HEADS * HEAD_BYTES;
// A token's K and V, and a gap, with which the swizzle puts eight tokens in different banks. A gap of 16 bytes would do
// that with no swizzle, but copies to places that are not multiples of 128 bytes are slower.
constexpr int PITCH = 2 * PLANE + 128;
constexpr int STAGE_BYTES = TILE * PITCH;

struct Segment {
  int row, req_id, first, end, part;
};

// What must wait for the kernels before this one.
enum Waits {
  LAST_TOKENS,  // of each segment, as no other can be of this step
  ALL,
  NOTHING,  // the one before is prefill.cu, which has waited for the rest, and writes nothing that this one reads
};

INLINE u32 swizzled(u32 address) { return address ^ address >> 3 & 0x70; }

// The map's box: a token's bytes, in rows of 128.
INLINE void copy_token(u32 to, const TensorMap& map, int token, u32 barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {0, 0, %2}], [%3], %4;"
      :
      : "r"(to), "l"(&map), "r"(token), "r"(barrier), "l"(policy)
      : "memory");
}

#define READ(manner, a, address)                                                         \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" manner ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])                          \
               : "r"(address)                                                            \
               : "memory")

INLINE u32 transposed(u32 pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// If K and V lie `together`, the keys' box has both: each copy takes some 40 ns to start.
INLINE void feed(const TensorMap& keys, const TensorMap& values, bool together, const Segment* segment,
                 const Segment* end, Waits waits, u32 stages, Ring<STAGES> ring) {
  const int lane = threadIdx.x % 32;
  const u64 once = read_once();
  for (u32 n = 0; segment < end; ++segment) {
    const Segment own = *segment;
    for (int start = own.first; start < own.end; start += TILE, ++n) {
      if (waits == ALL || (waits == LAST_TOKENS && start + TILE >= own.end)) wait_for_earlier();
      ring.await_empty(n);
      if (lane == 0) ring.expect(n, 2 * TILE * PLANE);
      __syncwarp();
      // A short tile repeats its last token: what lies beyond may be unmapped, and what the stage held may be NaN.
      const int token = own.req_id * SLOT + min(start + lane % TILE, own.end - 1);
      const u32 to = stages + n % STAGES * STAGE_BYTES + lane % TILE * PITCH;
      if (lane < TILE) copy_token(to, keys, token, ring.full(n), once);
      else if (!together) copy_token(to + PLANE, values, token, ring.full(n), once);
    }
  }
}

// A thread holds the queries 2 * (lane % 4) and the next, for the tokens or the dimensions lane / 4 and 8 further.
INLINE void attend(const Segment own, const u32* q, float* parts, float* sums, unsigned short* out, u32 stages,
                   Ring<STAGES> ring, u32& n) {
  const int lane = threadIdx.x % 32, kv_head = threadIdx.x / 32;
  u32 queries[DIM / 8];
  q += (own.row * HEADS + kv_head * GROUP + lane / 4) * (DIM / 2);
#pragma unroll
  for (int i = 0; i < DIM / 8; ++i) {  // in FP8, a thread gets four dimensions of K in a row
    queries[i] = lane / 4 < GROUP ? __ldcg(q + i / 2 * 8 + (FP8 ? lane % 4 * 2 + i % 2 : i % 2 * 4 + lane % 4)) : 0;
    if (FP8) queries[i] = factors(widen(queries[i]).x, widen(queries[i]).y);
  }

  const float none = __int_as_float(0xff800000);
  const u32 key = stages + lane % 16 * PITCH + kv_head * HEAD_BYTES + lane / 16 * 16;
  const u32 value = stages + (lane % 8 + lane / 16 * 8) * PITCH + PLANE + kv_head * HEAD_BYTES + lane / 8 % 2 * 16;
  float top[2] = {none, none}, total[2] = {}, weighted[DIM / 16][4] = {};
  for (int start = own.first; start < own.end; start += TILE, ++n) {
    const u32 stage = n % STAGES * STAGE_BYTES;
    float halves[2][4] = {}, scores[4];
    u32 k[HEAD_BYTES / 32][4], v[HEAD_BYTES / 32][4];
    ring.await_full(n);
#pragma unroll
    for (int i = 0; i < HEAD_BYTES / 32; ++i) READ("", k[i], swizzled(key + 32 * i) + stage);
#pragma unroll
    for (int i = 0; i < HEAD_BYTES / 32; ++i) READ(".trans", v[i], swizzled(value + 32 * i) + stage);
#pragma unroll
    for (int i = 0; i < DIM / 16; ++i) {
#if FP8
      const u32 upper = k[i / 2][i % 2 * 2], lower = k[i / 2][i % 2 * 2 + 1];
      const u32 tile[4] = {unpack(upper, 0), unpack(lower, 0), unpack(upper, 1), unpack(lower, 1)};
#else
      const u32(&tile)[4] = k[i];
#endif
      multiply(halves[i % 2], tile, queries[2 * i], queries[2 * i + 1]);
    }
    __syncwarp();
    if (lane == 0) ring.release(n);

#pragma unroll
    for (int i = 0; i < 4; ++i)
      scores[i] = start + lane / 4 + i / 2 * 8 < own.end ? (halves[0][i] + halves[1][i]) * SCALE : none;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      float most = fmaxf(top[j], fmaxf(scores[j], scores[j + 2]));
      for (int apart = 4; apart < 32; apart *= 2) most = fmaxf(most, __shfl_xor_sync(~0u, most, apart));
      const float fade = exp_2(top[j] - most);
      scores[j] = exp_2(scores[j] - most), scores[j + 2] = exp_2(scores[j + 2] - most);
      top[j] = most, total[j] = total[j] * fade + scores[j] + scores[j + 2];
#pragma unroll
      for (int i = 0; i < DIM / 16; ++i) weighted[i][j] *= fade, weighted[i][j + 2] *= fade;
    }
    const u32 early = transposed(factors(scores[0], scores[1])), late = transposed(factors(scores[2], scores[3]));
#pragma unroll
    for (int i = 0; i < DIM / 16; ++i) {
#if FP8  // transposed in pairs: a register has two dimensions of two tokens, so even ones take the upper rows
      const u32 left = __byte_perm(v[i / 2][i % 2], 0, 0x3120), right = __byte_perm(v[i / 2][i % 2 + 2], 0, 0x3120);
      const u32 tile[4] = {unpack(left, 0), unpack(left, 1), unpack(right, 0), unpack(right, 1)};
#else
      const u32(&tile)[4] = v[i];
#endif
      multiply(weighted[i], tile, early, late);
    }
  }

#pragma unroll
  for (int j = 0; j < 2; ++j) {
    for (int apart = 4; apart < 32; apart *= 2) total[j] += __shfl_xor_sync(~0u, total[j], apart);
    const int query = lane % 4 * 2 + j, head = (own.part < 0 ? own.row : own.part) * HEADS + kv_head * GROUP + query;
    if (query >= GROUP) continue;
    if (own.part >= 0 && lane < 4) sums[head] = top[j] + __log2f(total[j]);
    const float share = 1 / total[j];
#pragma unroll
    for (int i = 0; i < DIM / 8; ++i) {
      const float result = weighted[i / 2][i % 2 * 2 + j] * share;
      const int at = head * DIM + i / 2 * 16 + (FP8 ? lane / 4 * 2 + i % 2 : i % 2 * 8 + lane / 4);
      if (own.part < 0) out[at] = narrow(result, 0);
      else parts[at] = result;
    }
  }
}

extern "C" __global__ void __launch_bounds__(32 * KV_HEADS + 32, 1)
    decode(const __grid_constant__ TensorMap keys, const __grid_constant__ TensorMap values, int together, const u32* q,
           float* parts, float* sums, unsigned short* out, const int* lanes, const Segment* segments, Waits waits) {
  let_next_start();
  const u32 stages = shared_memory();
  const Ring<STAGES> ring{stages + STAGES * STAGE_BYTES};
  if (threadIdx.x == 32) prefetch(keys), prefetch(values);
  const Segment *segment = segments + lanes[blockIdx.x], *end = segments + lanes[blockIdx.x + 1];
  if (threadIdx.x == 0) ring.open(KV_HEADS);
  __syncthreads();
  if (threadIdx.x >= 32 * KV_HEADS) return feed(keys, values, together, segment, end, waits, stages, ring);
  if (segment < end && waits != NOTHING) wait_for_earlier();
  for (u32 n = 0; segment < end; ++segment) attend(*segment, q, parts, sums, out, stages, ring, n);
  if (blockIdx.x == gridDim.x - 1) wait_for_earlier();  // one must, or the next kernel could overtake the one before
}
