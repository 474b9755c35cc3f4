// Causal attention for spans of many queries on Hopper, in the manner of FlashAttention-3. A span is one request's
// queries in this step. workers/kernels/hopper/prefill.py launches it.
//
// Long prompts run at the GPU's power limit, so the kernel is built to move little data. A cluster of two blocks takes
// 256 of a KV head's queries, and each block multicasts half of every tile of K and V. The queries stay in registers.
// With heads of 256 the output takes up most of those, so the queries are in shared memory, and a tile is half as long.
//
// With an FP8 cache the queries are quantised too, each row with a scale of its own. wgmma cannot transpose FP8, so
// three more warps convert V to float16.
//
// This kernel lets the next one start only after its own inputs are ready, so decode.cu can run beside it without
// waiting. If `reserve_sms` says so, a third of the clusters exit at once and leave their SMs to decode.cu.
//
// The launcher defines GROUP (the query heads for each KV head), DIM, STAGES, SCALE (which includes log2(e)), TILE (the
// tokens in a stage), COPY_TOKENS, QUERY_BYTES (the queries' shared memory, or 0), SOFTCAP (or 0), SINKS (1 if there
// are any), and two wgmmas: WGMMA_QK into `scores`, and WGMMA_PV into `acc`. The number of KV heads is an argument,
// since it varies from step to step in latent attention's expanded form.

#if FP8
#define MMA_DTYPE "f16"  // the hardware converts FP8 only to float16
#endif
#include "hopper.cuh"

constexpr int HEAD_BYTES = FP8 ? DIM : 2 * DIM;
constexpr int PANEL_BYTES = TILE * 128;  // a tile is laid out in panels, each with 128 bytes of every token
constexpr int TILE_BYTES = TILE * HEAD_BYTES, UPCAST_TILE_BYTES = TILE * DIM * 2;
constexpr int STAGE_BYTES = 2 * TILE_BYTES + (FP8 ? UPCAST_TILE_BYTES : 0);
constexpr int WORK_ROWS = 256, KV_BYTES = 2 * HEAD_BYTES;

#include "softmax.cuh"
#include "tile_scheduler.cuh"

// A stage has a buffer for a tile's K, one for its V as the cache stores it, and in FP8 a third for V in float16.
// Each buffer has a pipeline of its own.
struct Stages {
  u32 memory;

  INLINE u32 address(u32 n, int buffer) const { return memory + n % STAGES * STAGE_BYTES + buffer * TILE_BYTES; }
  INLINE Pipeline<STAGES> pipeline(int buffer) const { return {memory + STAGES * (STAGE_BYTES + 16 * buffer)}; }
};
constexpr int K = 0, STORED_V = 1, V = FP8 ? 2 : 1;

// A tile is loaded in copies of COPY_TOKENS tokens, and the two blocks take turns at them. Copies that lie wholly past
// the span's end are left out, because that memory may be unmapped.
INLINE void producer(const TensorMap& keys, const TensorMap& values, TileScheduler scheduler, Stages stages) {
  WorkTile work;
  for (u32 n = 0; scheduler.next(work);)
#pragma unroll 1
    for (int tile = work.first_tile; tile < work.end_tile; ++tile, ++n) {
      const int tokens = min((work.length + COPY_TOKENS - 1) / COPY_TOKENS * COPY_TOKENS - tile * TILE, TILE);
      for (int buffer = K; buffer <= STORED_V; ++buffer) {
        stages.pipeline(buffer).producer_acquire(n);
        stages.pipeline(buffer).producer_expect(n, tokens * HEAD_BYTES);
#pragma unroll 1
        for (int first = blockIdx.x % 2 * COPY_TOKENS; first < tokens; first += 2 * COPY_TOKENS)
          for (int byte = 0; byte < HEAD_BYTES; byte += 128)
            tma_load_multicast(stages.address(n, buffer) + byte * TILE + first * 128, buffer == K ? keys : values,
                               work.kv_head * HEAD_BYTES + byte, work.key_start + tile * TILE + first,
                               stages.pipeline(buffer).full_barrier(n), evict_normal());
      }
    }
}

// Converts each tile of V from FP8 to float16. Both buffers are swizzled: the index of each 16 bytes of a token is
// XORed with token % 8.
INLINE void upcast_values(TileScheduler scheduler, Stages stages) {
  const int lane = threadIdx.x % 32, chunk = lane % 16;  // a chunk is eight dimensions
  WorkTile work;
  for (u32 n = 0; scheduler.next(work);)
    for (int tile = work.first_tile; tile < work.end_tile; ++tile, ++n) {
      stages.pipeline(STORED_V).consumer_wait(n), stages.pipeline(V).producer_acquire(n);
      const u32 from = stages.address(n, STORED_V) + chunk % 2 * 8, to = stages.address(n, V) + chunk / 8 * PANEL_BYTES;
#pragma unroll 1
      for (int first = (threadIdx.x / 32 - 9) * 16 + lane / 16; first < TILE; first += 48) {
        uint2 fp8[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const u32 token = first + 2 * i, address = from + token * 128 + (chunk / 2 ^ token % 8) * 16;
          asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(fp8[i].x), "=r"(fp8[i].y) : "r"(address) : "memory");
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const u32 token = first + 2 * i, address = to + token * 128 + (chunk % 8 ^ token % 8) * 16;
          asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
                       :
                       : "r"(address), "r"(upcast_fp8(fp8[i].x, 0)), "r"(upcast_fp8(fp8[i].x, 1)),
                         "r"(upcast_fp8(fp8[i].y, 0)), "r"(upcast_fp8(fp8[i].y, 1))
                       : "memory");
        }
      }
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      __syncwarp();
      if (lane < 2) stages.pipeline(STORED_V).consumer_release(n, lane);
      if (lane == 0) stages.pipeline(V).producer_commit(n);
    }
}

// Loads one of the thread's two rows of Q into every other register of wgmma's A operand. Returns the row's scale,
// which is 1 unless the row is quantised.
INLINE float load_query(const u32* q, u32* fragment) {
  q += threadIdx.x % 4 * (FP8 ? 2 : 1);
  if (!FP8) {
#pragma unroll
    for (int i = 0; i < DIM / 8; ++i) fragment[2 * i] = __ldcg(q + 4 * i);
    return 1;
  }
  float2 x[DIM / 8];
  float amax = 1e-20f;
#pragma unroll
  for (int i = 0; i < DIM / 8; ++i) {
    x[i] = unpack(__ldcg(q + i / 2 * 8 + i % 2));
    amax = fmaxf(amax, fmaxf(fabsf(x[i].x), fabsf(x[i].y)));
  }
  for (int offset = 1; offset < 4; offset *= 2) amax = fmaxf(amax, __shfl_xor_sync(~0u, amax, offset));
  const float to_fp8 = __fdividef(448, amax);
#pragma unroll
  for (int i = 0; i < DIM / 8; i += 2)
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
        "mov.b32 %0, {low, high}; }"
        : "=r"(fragment[i])
        : "f"(x[i].x * to_fp8), "f"(x[i].y * to_fp8), "f"(x[i + 1].x * to_fp8), "f"(x[i + 1].y * to_fp8));
  return amax * (1.f / 448);
}

#if QUERY_BYTES
static_assert(HEAD_BYTES == 32 * 16 && TILE == 64, "a lane copies 16 bytes of a row, and a warpgroup has TILE rows");

INLINE void warpgroup_sync(int warpgroup) { asm volatile("bar.sync %0, 128;" ::"r"(3 + warpgroup) : "memory"); }

// Copies a warp's 16 rows of Q to its warpgroup's `tile` in shared memory, which is laid out as a tile of K is.
// `row_address` gives the address in Q of the warp's i-th row.
template <typename RowAddress>
INLINE void stage_queries(RowAddress row_address, u32 tile, int warp) {
  const int lane = threadIdx.x % 32;
  const u32 to = tile + lane / 8 * PANEL_BYTES + warp % 4 * 16 * 128;
  warpgroup_sync(warp / 4);  // no warp still multiplies by the queries that were here before
#pragma unroll
  for (int i = 0; i < 16; ++i)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                 :
                 : "r"(to + i * 128 + (lane % 8 ^ i % 8) * 16), "l"(__cvta_generic_to_global(row_address(i) + 4 * lane))
                 : "memory");
  asm volatile("cp.async.wait_all; fence.proxy.async.shared::cta;" ::: "memory");
  warpgroup_sync(warp / 4);
}
#endif

// Zeroes a tile of V from that token on. What lies past a span's end may be NaN, which a P of 0 would not cancel.
INLINE void zero_tail(int token, u32 tile, int warpgroup) {
  for (int byte = token * 128 + threadIdx.x % 128 * 16; byte < PANEL_BYTES; byte += 128 * 16)
    for (int panel = 0; panel < DIM / 64; ++panel)
      asm volatile("st.shared.v4.b32 [%0], {0, 0, 0, 0};" ::"r"(tile + panel * PANEL_BYTES + byte) : "memory");
  asm volatile("fence.proxy.async.shared::cta; bar.sync %0, 128;" ::"r"(3 + warpgroup) : "memory");
}

// Ping-pong scheduling: the warpgroups take turns at the tensor cores, so one's softmax overlaps the other's matmuls.
INLINE void wait_turn(int warpgroup) { asm volatile("bar.sync %0, 256;" ::"r"(1 + warpgroup) : "memory"); }
INLINE void end_turn(int warpgroup) { asm volatile("bar.arrive %0, 256;" ::"r"(2 - warpgroup) : "memory"); }

INLINE void consumer(const WorkTile& work, int kv_heads, int window, const u32* q, const float* sinks,
                     unsigned short* out, Stages stages, u32& n) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), warpgroup = warp / 4, lane = threadIdx.x % 32;
  const int first_row = work.first_row + blockIdx.x % 2 * 128 + 16 * warp, row = first_row + lane / 4;
  const auto row_offset = [&](int row) {  // in Q and in the output
    const int token = work.query_start + min(row / GROUP, work.queries - 1);
    return (long long)((token * kv_heads + work.kv_head) * GROUP + row % GROUP) * DIM;
  };
  u32 p[TILE / 4];
  float scores[TILE / 2], acc[DIM / 2] = {};
  Softmax softmax{{work.position(row), work.position(row + 8)}, window};
#if QUERY_BYTES
  const u32 query_tile = shared_memory() + warpgroup * TILE_BYTES;
  stage_queries([&](int i) { return q + row_offset(first_row + i) / 2; }, query_tile, warp);
  softmax.scales[0] = softmax.scales[1] = SCALE;
#else
  u32 queries[HEAD_BYTES / 8];
#pragma unroll
  for (int j = 0; j < 2; ++j) softmax.scales[j] = SCALE * load_query(q + row_offset(row + 8 * j) / 2, queries + j);
#endif

  const int min_position = work.position(first_row), max_position = work.position(first_row + 15);  // of this warp
  const auto release = [&](u32 n, int buffer) {  // a buffer that is multicast is released in both blocks
    if (buffer > STORED_V && lane == 0) stages.pipeline(buffer).consumer_release(n);
    if (buffer <= STORED_V && lane < 2) stages.pipeline(buffer).consumer_release(n, lane);
  };
  const auto gemm_qk = [&](u32 n) {
#pragma unroll
    for (int i = 0; i < HEAD_BYTES / 32; ++i) {
      const auto columns = [&](u32 tile) { return smem_descriptor(tile) + i / 4 * PANEL_BYTES / 16 + i % 4 * 2; };
#if QUERY_BYTES
      WGMMA_QK(columns(query_tile), columns(stages.address(n, K)), int(i > 0));
#else
      WGMMA_QK(queries + 4 * i, columns(stages.address(n, K)), int(i > 0));
#endif
    }
  };
  const auto gemm_pv = [&](u32 n) {
#pragma unroll
    for (int i = 0; i < TILE / 16; ++i)
      WGMMA_PV(p + 4 * i, smem_descriptor(stages.address(n, V), PANEL_BYTES) + i * 128, 1);
  };
  const auto wait_for_next_turn_inputs = [&](int tile) {  // this tile's V, and the next tile's K
    stages.pipeline(V).consumer_wait(n);
    if (tile + 1 < work.end_tile) stages.pipeline(K).consumer_wait(n + 1);
  };
  const auto softmax_step = [&](int tile, bool is_first) {
    if (SOFTCAP > 0) softmax.cap(scores, SOFTCAP);
    if (tile * TILE + TILE - 1 > min_position || max_position - tile * TILE >= window)
      softmax.mask(scores, tile * TILE);
    softmax.update(scores, p, acc, is_first);
  };

  stages.pipeline(K).consumer_wait(n);
  wgmma_fence(), gemm_qk(n), wgmma_commit();
  wgmma_wait<0>(scores);
  release(n, K);
  softmax_step(work.first_tile, true);
  wait_for_next_turn_inputs(work.first_tile);
  for (int tile = work.first_tile + 1; tile < work.end_tile; ++tile) {
    ++n;
    wait_turn(warpgroup);
    wgmma_fence(), gemm_qk(n), gemm_pv(n - 1), wgmma_commit();
    end_turn(warpgroup);
    // Waiting costs nothing here, as the warp must wait for its wgmmas anyway. But with only two stages, those copies
    // have just begun.
    if (STAGES > 2) wait_for_next_turn_inputs(tile);
    wgmma_wait<0>(scores), fence_operand(acc);
    release(n, K), release(n - 1, V);
    softmax_step(tile, false);
    if (STAGES <= 2) wait_for_next_turn_inputs(tile);
  }
  if (work.end_tile * TILE > work.length) zero_tail(work.length % TILE, stages.address(n, V), warpgroup);
  wgmma_fence(), gemm_pv(n), wgmma_commit();
  wgmma_wait<0>(acc);
  release(n++, V);

#pragma unroll
  for (int j = 0; j < 2; ++j) {
    float row_sum = softmax.row_sum[j];
    for (int offset = 1; offset < 4; offset *= 2) row_sum += __shfl_xor_sync(~0u, row_sum, offset);
    if (SINKS) {
      const float sink = sinks[work.kv_head * GROUP + (row + 8 * j) % GROUP];
      row_sum += fast_exp2(sink * LOG2_E - softmax.row_max[j] * softmax.scales[j]);
    }
    const float inverse_sum = __fdividef(1, row_sum);
    const auto pair = [&](int i) { return pack(acc[i] * inverse_sum, acc[i + 1] * inverse_sum); };
#pragma unroll
    for (int i = 0; i < DIM / 16; ++i)
      store_strip(out + row_offset(row + 8 * j) + 16 * i, pair(8 * i + 2 * j), pair(8 * i + 2 * j + 4),
                  row + 8 * j < work.queries * GROUP);
  }
}

extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
    prefill(const __grid_constant__ TensorMap keys, const __grid_constant__ TensorMap values, const u32* q,
            unsigned short* out, const int* query_starts, const int* key_starts, const int* lengths,
            const int* reserve_sms, int spans, int kv_heads, int window, const float* sinks) {
  const int clusters = working_clusters(reserve_sms);
  if (blockIdx.x / 2 >= clusters) return;
  const Stages stages{shared_memory() + QUERY_BYTES};
  TileScheduler scheduler{query_starts, key_starts, lengths, spans, kv_heads, window, clusters};
  if (threadIdx.x == 0) {  // the counts are of warps: those of both blocks for a buffer that is multicast
    stages.pipeline(K).init(16), stages.pipeline(STORED_V).init(FP8 ? 6 : 16);
    if (FP8) stages.pipeline(V).init(8, 3);
  }
  cluster_sync();
  pdl_wait();
  pdl_launch_dependents();
  if (threadIdx.x >= 256) {
    warpgroup_reg_dealloc();
    if (threadIdx.x == 256) producer(keys, values, scheduler, stages);
    if (FP8 && threadIdx.x >= 288) upcast_values(scheduler, stages);
    __syncwarp();
    cluster_sync();
  } else {
    warpgroup_reg_alloc();
    if (threadIdx.x >= 128) end_turn(1);  // warpgroup 0 has the first turn
    WorkTile work;
    for (u32 n = 0; scheduler.next(work);) consumer(work, kv_heads, window, q, sinks, out, stages, n);
    cluster_sync();  // this block must not exit while the other may still arrive on its barriers
  }
}
