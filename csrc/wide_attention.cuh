// Attention with values of 512, which wide_prefill.cu and wide_decode.cu share. It serves Gemma 4's full layers, and
// latent attention's absorbed form, where a key has ROPE_DIM more dimensions and its last 512 are also the value.
//
// A block attends with 64 rows at a time. A row is one query head of one token. Their output needs the registers of two
// warpgroups, so each holds half of its columns. The first warpgroup also computes the scores and the softmax, and
// hands P to the second through shared memory.
//
// The launcher defines HEADS, KV_HEADS, ROPE_DIM (or 0), STAGES, SCALE (which includes log2(e)), and two wgmmas:
// WGMMA_QK into `scores`, and WGMMA_PV into `acc`. The kernel defines CLUSTER, the blocks that share each tile.
//
// Each kernel has a type of its own for a piece of work, with these members:
//   kv_head, first_token, tokens  the keys to read. `first_token` counts from the beginning of the cache.
//   is_read_again                 whether other work reads the same keys
//   window, position(row)         a row sees `window` keys up to its position, which counts from `first_token`
//   query(row)                    the row's index in Q, or -1 if the row is padding
//   result(row)                   where the row's output goes

#include "hopper.cuh"

constexpr int DIM = 512, KEY_DIM = ROPE_DIM + DIM, ROWS = 64, TILE = 64;
constexpr int GROUP = HEADS / KV_HEADS;  // query heads for each KV head
constexpr bool LATENT = ROPE_DIM > 0;
// A tile of Q, K or V is made of groups of 8 rows. A group is made of panels, each with 128 bytes of its 8 rows.
constexpr int PANELS = KEY_DIM / 64, PANEL_BYTES = 8 * 128, GROUP_BYTES = PANELS * PANEL_BYTES;
constexpr int TILE_BYTES = TILE / 8 * GROUP_BYTES;
constexpr int LOADS = LATENT ? 1 : 2;  // for each tile: its K, and then its V unless that is a part of K

#include "softmax.cuh"

// Each thread of the first warpgroup gives this to its counterpart in the second, for each tile.
struct Handover {
  u32 p[TILE / 4];
  float factors[2], row_sum[2];  // the factors rescale the output so far
};
constexpr int HANDOVER_VECTORS = sizeof(Handover) / 16;

struct SharedMemory {
  u32 queries;

  INLINE u32 stage(u32 n) const { return queries + (1 + n % STAGES) * TILE_BYTES; }
  INLINE u32 handover() const { return queries + (1 + STAGES) * TILE_BYTES; }
  INLINE Pipeline<STAGES> pipeline() const { return {handover() + 128 * u32(sizeof(Handover))}; }
  INLINE void init() const { pipeline().init(8 * CLUSTER); }  // each consumer warp of each block releases a stage
};

struct Result {
  unsigned short* values;
  float* lse;  // or null
};

enum NamedBarrier { QUERIES_STAGED = 1, HANDOVER_FULL, HANDOVER_EMPTY };
INLINE void consumers_sync(NamedBarrier id) { asm volatile("bar.sync %0, 256;" ::"r"(int(id)) : "memory"); }
INLINE void consumers_arrive(NamedBarrier id) { asm volatile("bar.arrive %0, 256;" ::"r"(int(id)) : "memory"); }

// A layer's K or V. The box of its map is a group.
struct CacheTensor {
  const TensorMap& map;
  const char* address;
  int token_stride;  // in bytes

  template <typename Work>
  INLINE const char* head(const Work& work, int token) const {
    return address + (long long)(work.first_token + token) * token_stride + first_panel(work) * 128;
  }

  template <typename Work>
  static INLINE int first_panel(const Work& work) {
    return LATENT ? 0 : work.kv_head * PANELS;
  }
};

#define TMA_3D "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define GROUP_OPERANDS "r"(to), "l"(&map), "r"(token), "r"(panel), "r"(barrier), "l"(policy)

INLINE void tma_load_group(u32 to, const TensorMap& map, int token, int panel, u32 barrier, u64 policy) {
  if (CLUSTER == 1)
    asm volatile(TMA_3D ".L2::cache_hint [%0], [%1, {0, %2, %3}], [%4], %5;" ::GROUP_OPERANDS : "memory");
  else
    asm volatile(TMA_3D ".multicast::cluster.L2::cache_hint [%0], [%1, {0, %2, %3}], [%4], %6, %5;"
                 :
                 : GROUP_OPERANDS, "h"((unsigned short)3)
                 : "memory");
}

// A warp starts to copy a group without TMA. `address(i)` is that of the i-th row. Unless it `exists(i)`, the row is
// not read, and gets zeros.
template <typename Address, typename Exists>
INLINE void copy_group(u32 group, Address address, Exists exists) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    const int row = 4 * j + lane / 8, bytes = exists(row) ? 16 : 0;
    const u32 to = group + row * 128 + (lane % 8 ^ row) * 16;
    const u64 from = __cvta_generic_to_global(address(row)) + lane % 8 * 16;
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel)
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                   :
                   : "r"(to + panel * PANEL_BYTES), "l"(from + panel * 128), "r"(bytes)
                   : "memory");
  }
}

// How many of a tile's steps of 16 tokens have any token. Only those are loaded, and zeros fill up the last of them.
template <typename Work>
INLINE int loaded_steps(const Work& work, int first) {
  return min((work.tokens - first + 15) / 16, TILE / 16);
}

// A warp loads the tile that begins at the work's token `first`. TMA copies the whole groups, at which the blocks of a
// cluster take turns. It cannot copy the last few tokens, since what follows them may be unmapped. Its zero fill for
// a box that is partly out of bounds is unsafe too: that copy can fault if the map's first address is unmapped.
template <typename Work>
INLINE void load_tile(CacheTensor cache, const Work& work, int first, SharedMemory smem, u32 n) {
  const int whole_groups = min(work.tokens - first, TILE) / 8, groups = 2 * loaded_steps(work, first);
  const u32 barrier = smem.pipeline().full_barrier(n);
  smem.pipeline().producer_acquire(n);
  if (whole_groups < groups) {
#pragma unroll 1
    for (int token = first + 8 * whole_groups; token < first + 8 * groups; token += 8)
      copy_group(
          smem.stage(n) + (token - first) / 8 * GROUP_BYTES,
          [&](int i) { return cache.head(work, min(token + i, work.tokens - 1)); },
          [&](int i) { return token + i < work.tokens; });
    // This adds an arrival to those that the barrier expects, and makes it once the thread's copies are done.
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(barrier) : "memory");
  }
  __syncwarp();
  if (threadIdx.x % 32 == 0) {
    const u64 policy = work.is_read_again ? evict_normal() : evict_first();
    smem.pipeline().producer_expect(n, whole_groups * GROUP_BYTES);
#pragma unroll 1
    for (int group = blockIdx.x % CLUSTER; group < whole_groups; group += CLUSTER)
      tma_load_group(smem.stage(n) + group * GROUP_BYTES, cache.map, work.first_token + first + 8 * group,
                     cache.first_panel(work), barrier, policy);
  }
  __syncwarp();
}

template <typename Work>
INLINE void load_tiles(CacheTensor keys, CacheTensor values, const Work& work, int first, SharedMemory smem, u32& n) {
  load_tile(keys, work, first, smem, n++);
  if (!LATENT) load_tile(values, work, first, smem, n++);
}

INLINE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// wgmma sees what was copied without TMA only after this.
INLINE void fence_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Each consumer warp copies a group of Q's rows. Nothing still reads the rows before them, since every warp of the
// first warpgroup had their last scores when it handed over their last P.
template <typename Work>
INLINE void stage_queries(const Work& work, const unsigned short* q, u32 tile) {
  const int warp = threadIdx.x / 32;
  copy_group(
      tile + warp * GROUP_BYTES, [&](int i) { return q + (long long)max(work.query(8 * warp + i), 0) * KEY_DIM; },
      [&](int i) { return work.query(8 * warp + i) >= 0; });
  wait_for_copies(), fence_copies();
  consumers_sync(QUERIES_STAGED);
}

INLINE void send(const Handover& handover, u32 buffer) {
  const uint4* vectors = reinterpret_cast<const uint4*>(&handover);
  consumers_sync(HANDOVER_EMPTY);
#pragma unroll
  for (int i = 0; i < HANDOVER_VECTORS; ++i)
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(buffer + (i * 128 + threadIdx.x % 128) * 16), "r"(vectors[i].x), "r"(vectors[i].y),
                   "r"(vectors[i].z), "r"(vectors[i].w)
                 : "memory");
  consumers_arrive(HANDOVER_FULL);
}

INLINE void receive(Handover& handover, u32 buffer) {
  uint4* vectors = reinterpret_cast<uint4*>(&handover);
  consumers_sync(HANDOVER_FULL);
#pragma unroll
  for (int i = 0; i < HANDOVER_VECTORS; ++i)
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(vectors[i].x), "=r"(vectors[i].y), "=r"(vectors[i].z), "=r"(vectors[i].w)
                 : "r"(buffer + (i * 128 + threadIdx.x % 128) * 16)
                 : "memory");
  consumers_arrive(HANDOVER_EMPTY);
}

template <int WARPGROUP, typename Work>
INLINE void attend(const Work& work, const unsigned short* q, SharedMemory smem, u32& n) {
  const int lane = threadIdx.x % 32, first_row = threadIdx.x / 32 % 4 * 16, row = first_row + lane / 4;
  const int min_position = work.position(first_row), max_position = work.position(first_row + 15);  // of this warp
  const Pipeline<STAGES> pipeline = smem.pipeline();
  const auto release = [&](u32 n, int arrivals) {
    if (lane >= arrivals * CLUSTER) return;
    if (CLUSTER == 1) pipeline.consumer_release(n);
    else pipeline.consumer_release(n, lane % CLUSTER);
  };
  Softmax softmax{{work.position(row), work.position(row + 8)}, work.window, {SCALE, SCALE}};
  alignas(16) Handover handover;
  float acc[DIM / 4] = {};
  stage_queries(work, q, smem.queries);

#pragma unroll 1
  for (int first = 0; first < work.tokens; first += TILE, n += LOADS) {
    const auto wait_for_tile = [&](u32 n) {
      pipeline.consumer_wait(n);
      if (first + TILE > work.tokens) fence_copies();
    };
    if (WARPGROUP == 0) {
      float scores[TILE / 2], factors[4] = {1, 1, 1, 1};  // the softmax rescales `factors` as it would an output
      const u64 a = smem_descriptor(smem.queries, 16, GROUP_BYTES), b = smem_descriptor(smem.stage(n), 16, GROUP_BYTES);
      wait_for_tile(n);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < KEY_DIM / 16; ++i) {
        const int columns = i / 4 * PANEL_BYTES / 16 + i % 4 * 2;
        WGMMA_QK(a + columns, b + columns, int(i > 0));
      }
      wgmma_commit();
      wgmma_wait<0>(scores);
      if (!LATENT) release(n, 2);  // also for the second warpgroup, which does not read K
      if (first + TILE - 1 > min_position || max_position - first >= work.window) softmax.mask(scores, first);
      softmax.update(scores, handover.p, factors, first == 0);
#pragma unroll
      for (int j = 0; j < 2; ++j) handover.factors[j] = factors[2 * j], handover.row_sum[j] = softmax.row_sum[j];
      send(handover, smem.handover());
    } else {
      receive(handover, smem.handover());
    }
    if (__any_sync(~0u, handover.factors[0] != 1 || handover.factors[1] != 1) && first > 0) {
#pragma unroll
      for (int i = 0; i < DIM / 4; ++i) acc[i] *= handover.factors[i / 2 % 2];
    }

    const u32 v = n + LOADS - 1, columns = (ROPE_DIM + WARPGROUP * DIM / 2) / 64 * PANEL_BYTES;
    const u64 b = smem_descriptor(smem.stage(v) + columns, PANEL_BYTES, GROUP_BYTES);
    const int last_step = loaded_steps(work, first) - 1;
    wait_for_tile(v);
    fence_operand(acc), wgmma_fence();
    // A step that was not loaded may hold NaN, which its P of 0 would not cancel. So it takes another step's V.
#pragma unroll
    for (int i = 0; i < TILE / 16; ++i) WGMMA_PV(handover.p + 4 * i, b + min(i, last_step) * (GROUP_BYTES / 8), 1);
    wgmma_commit();
    wgmma_wait<0>(acc);
    release(v, 1);
  }

#pragma unroll
  for (int j = 0; j < 2; ++j) {
    const bool exists = work.query(row + 8 * j) >= 0;
    if (!__any_sync(~0u, exists)) break;
    float row_sum = handover.row_sum[j];
    for (int offset = 1; offset < 4; offset *= 2) row_sum += __shfl_xor_sync(~0u, row_sum, offset);
    const Result result = exists ? work.result(row + 8 * j) : Result{};
    if (WARPGROUP == 0 && result.lse && lane % 4 == 0) *result.lse = softmax.row_max[j] * SCALE + __log2f(row_sum);
    const float inverse_sum = __fdividef(1, row_sum);
    const auto pair = [&](int i) { return pack(acc[i] * inverse_sum, acc[i + 1] * inverse_sum); };
#pragma unroll
    for (int i = 0; i < DIM / 32; ++i)
      store_strip(result.values + WARPGROUP * DIM / 2 + 16 * i, pair(8 * i + 2 * j), pair(8 * i + 2 * j + 4), exists);
  }
}

// What the block's first 256 threads do. `scheduler.next(work)` gives them their pieces of work.
template <typename Work, typename Scheduler>
INLINE void consumers(Scheduler scheduler, const unsigned short* q, SharedMemory smem) {
  Work work;
  if (__shfl_sync(~0u, threadIdx.x / 128, 0) == 0) {
    for (u32 n = 0; scheduler.next(work);) attend<0>(work, q, smem, n);
  } else {
    consumers_arrive(HANDOVER_EMPTY);
    for (u32 n = 0; scheduler.next(work);) attend<1>(work, q, smem, n);
  }
}
