// Causal attention for spans of many queries on Hopper, in FlashAttention's manner. It takes `Spans`' tensors, and
// workers/attention/hopper.py launches it.
//
// Long prompts run at the GPU's power limit, so it is built to move little. A pair of blocks takes 256 of a KV head's
// queries, and each loads half of every tile of K and V for both. The queries stay in registers.
//
// With an FP8 cache the queries are narrowed too, each row by a scale of its own. wgmma cannot transpose FP8, so three
// more warps widen V.
//
// The next kernel may start only once this one's inputs are ready, so decode.cu can run beside it with no wait of its
// own. If `spare` says so, a third of the pairs leave their multiprocessors to it from the start.
//
// Defined by the launcher: HEADS, KV_HEADS, DIM, STAGES, SCALE, PIECE, and the wgmmas SCORE and WEIGH.

#if FP8
#define FACTOR "f16"  // which the chip widens FP8 to
#endif
#include "hopper.cuh"

constexpr int TILE = 128, GROUP = HEADS / KV_HEADS;
constexpr int HEAD_BYTES = FP8 ? DIM : 2 * DIM;
constexpr int PANEL_BYTES = TILE * 128;  // a panel has 128 bytes of each token
constexpr int TILE_BYTES = TILE * HEAD_BYTES, WIDE_BYTES = TILE * DIM * 2;
constexpr int STAGE_BYTES = 2 * TILE_BYTES + (FP8 ? WIDE_BYTES : 0);
constexpr int IN_L2 = (16 << 20) / (2 * KV_HEADS * HEAD_BYTES);  // tokens, with all their heads

// A stage has a tile's K, its V, and perhaps that widened. Each has its own barriers.
struct Stages {
  u32 memory;

  INLINE u32 at(u32 n, int part) const { return memory + n % STAGES * STAGE_BYTES + part * TILE_BYTES; }
  INLINE Ring<STAGES> ring(int part) const { return {memory + STAGES * (STAGE_BYTES + 16 * part)}; }
};
constexpr int K = 0, STORED_V = 1, V = FP8 ? 2 : 1;

struct Job {
  int query_start, queries, key_start, length;  // the span's
  int kv_head, first_row;                       // a span has a row for each query of each head in the group
  int first_tile, end_tile;

  INLINE int position(int row) const { return length - queries + min(row / GROUP, queries - 1); }
};

// A pair's jobs. A span's longest come first, and every other round goes backwards, which evens out the pairs' loads.
struct Jobs {
  const int *query_starts, *key_starts, *lengths;
  int spans, window, pairs;
  int round = 0, span = 0, before = 0;

  INLINE bool next(Job& job) {
    const int pair = blockIdx.x / 2;
    const int index = round * pairs + (round % 2 ? pairs - 1 - pair : pair);
    for (++round; span < spans; ++span) {
      job.query_start = query_starts[span], job.queries = query_starts[span + 1] - job.query_start;
      const int blocks = (job.queries * GROUP + 255) / 256, nth = index - before;
      if (nth >= blocks * KV_HEADS) {
        before += blocks * KV_HEADS;
        continue;
      }
      job.key_start = key_starts[span], job.length = lengths[span];
      // Head by head, a long context is read once. But then the pairs' loads even out only if jobs differ little.
      const bool by_head = job.length > max(IN_L2, 4 * job.queries);
      job.kv_head = by_head ? nth / blocks : nth % KV_HEADS;
      job.first_row = (blocks - 1 - (by_head ? nth % blocks : nth / KV_HEADS)) * 256;
      job.first_tile = max(job.position(job.first_row) - window + 1, 0) / TILE;
      job.end_tile = job.position(job.first_row + 255) / TILE + 1;
      return true;
    }
    return false;
  }
};

// A tile comes in pieces of PIECE tokens, which the two blocks take turns at. Those past the span may be unmapped.
INLINE void feed(const TensorMap& keys, const TensorMap& values, Jobs jobs, Stages stages) {
  Job job;
  for (u32 n = 0; jobs.next(job);)
#pragma unroll 1
    for (int tile = job.first_tile; tile < job.end_tile; ++tile, ++n) {
      const int tokens = min((job.length + PIECE - 1) / PIECE * PIECE - tile * TILE, TILE);
      for (int part = K; part <= STORED_V; ++part) {
        stages.ring(part).await_empty(n);
        stages.ring(part).expect(n, tokens * HEAD_BYTES);
#pragma unroll 1
        for (int first = blockIdx.x % 2 * PIECE; first < tokens; first += 2 * PIECE)
          for (int at = 0; at < HEAD_BYTES; at += 128)
            copy_to_pair(stages.at(n, part) + at * TILE + first * 128, part == K ? keys : values,
                         job.kv_head * HEAD_BYTES + at, job.key_start + tile * TILE + first, stages.ring(part).full(n),
                         read_again());
      }
    }
}

// Both tiles are swizzled: a token's pieces of 16 bytes change places by its number.
INLINE void widen_values(Jobs jobs, Stages stages) {
  const int lane = threadIdx.x % 32, eighth = lane % 16;  // eight dimensions
  Job job;
  for (u32 n = 0; jobs.next(job);)
    for (int tile = job.first_tile; tile < job.end_tile; ++tile, ++n) {
      stages.ring(STORED_V).await_full(n), stages.ring(V).await_empty(n);
      const u32 from = stages.at(n, STORED_V) + eighth % 2 * 8, to = stages.at(n, V) + eighth / 8 * PANEL_BYTES;
#pragma unroll 1
      for (int first = (threadIdx.x / 32 - 9) * 16 + lane / 16; first < TILE; first += 48) {
        uint2 narrow[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const u32 token = first + 2 * i, at = from + token * 128 + (eighth / 2 ^ token % 8) * 16;
          asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(narrow[i].x), "=r"(narrow[i].y) : "r"(at) : "memory");
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const u32 token = first + 2 * i, at = to + token * 128 + (eighth % 8 ^ token % 8) * 16;
          asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
                       :
                       : "r"(at), "r"(unpack(narrow[i].x, 0)), "r"(unpack(narrow[i].x, 1)), "r"(unpack(narrow[i].y, 0)),
                         "r"(unpack(narrow[i].y, 1))
                       : "memory");
        }
      }
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      __syncwarp();
      if (lane < 2) stages.ring(STORED_V).release(n, lane);
      if (lane == 0) stages.ring(V).fill(n);
    }
}

// One of the thread's two rows, into every other register of wgmma's operand. Returns its scale.
INLINE float read_query(const u32* q, u32* held) {
  q += threadIdx.x % 4 * (FP8 ? 2 : 1);
  if (!FP8) {
#pragma unroll
    for (int i = 0; i < DIM / 8; ++i) held[2 * i] = __ldcg(q + 4 * i);
    return 1;
  }
  float2 wide[DIM / 8];
  float most = 1e-20f;
#pragma unroll
  for (int i = 0; i < DIM / 8; ++i) {
    wide[i] = widen(__ldcg(q + i / 2 * 8 + i % 2));
    most = fmaxf(most, fmaxf(fabsf(wide[i].x), fabsf(wide[i].y)));
  }
  for (int apart = 1; apart < 4; apart *= 2) most = fmaxf(most, __shfl_xor_sync(~0u, most, apart));
  const float gain = __fdividef(448, most);
#pragma unroll
  for (int i = 0; i < DIM / 8; i += 2)
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
        "mov.b32 %0, {low, high}; }"
        : "=r"(held[i])
        : "f"(wide[i].x * gain), "f"(wide[i].y * gain), "f"(wide[i + 1].x * gain), "f"(wide[i + 1].y * gain));
  return most * (1.f / 448);
}

// A thread has two rows, 8 apart, and two columns in every eight.
//
// A row's weights are relative to `top`, the greatest score that it had when it last looked. It looks again only when
// they grow large, which spares most tiles the search and the rescaling. Below LARGE, they fit float16.
struct Softmax {
  static constexpr float LARGE = 1 << 14;

  int positions[2], window;
  float scales[2];
  float top[2] = {-1e30f, -1e30f}, total[2] = {};

  INLINE void mask(float (&scores)[TILE / 2], int first) const {
#pragma unroll
    for (int i = 0; i < TILE / 2; ++i) {
      const u32 behind = positions[i / 2 % 2] - first - threadIdx.x % 4 * 2 - (i / 4 * 8 + i % 2);
      if (behind >= u32(window)) scores[i] = __int_as_float(0xff800000);
    }
  }

  INLINE void rescale(const float (&scores)[TILE / 2], float (&sum)[DIM / 2]) {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      float most = top[j];
#pragma unroll
      for (int i = 2 * j; i < TILE / 2; i += 4) most = fmaxf(most, fmaxf(scores[i], scores[i + 1]));
      for (int apart = 1; apart < 4; apart *= 2) most = fmaxf(most, __shfl_xor_sync(~0u, most, apart));
      const float fade = exp_2((top[j] - most) * scales[j]);
      top[j] = most, total[j] *= fade;
#pragma unroll
      for (int i = 2 * j; i < DIM / 2; i += 4) sum[i] *= fade, sum[i + 1] *= fade;
    }
  }

  // Returns what they add to the thread's two totals.
  INLINE float2 weigh(const float (&scores)[TILE / 2], u32 (&weights)[TILE / 4]) const {
    float added[2];
#pragma unroll
    for (int i = 0; i < TILE / 4; ++i) {
      const float scale = scales[i % 2], shift = -top[i % 2] * scale;
      const float left = exp_2(fmaf(scores[2 * i], scale, shift)), right = exp_2(fmaf(scores[2 * i + 1], scale, shift));
      added[i % 2] = i < 2 ? left + right : added[i % 2] + (left + right);
      weights[i] = factors(left, right);
    }
    return {added[0], added[1]};
  }

  INLINE void add(const float (&scores)[TILE / 2], u32 (&weights)[TILE / 4], float (&sum)[DIM / 2], bool first) {
    float2 added;
    if (!first) added = weigh(scores, weights);
    if (first || __any_sync(~0u, added.x + added.y > LARGE)) {
      rescale(scores, sum);
      added = weigh(scores, weights);
    }
    total[0] += added.x, total[1] += added.y;
  }
};

// What lies past the last token may be NaN, which a weight of 0 would not cancel.
INLINE void clear_from(int token, u32 stage, int warpgroup) {
  for (int at = token * 128 + threadIdx.x % 128 * 16; at < PANEL_BYTES; at += 128 * 16)
    for (int panel = 0; panel < DIM / 64; ++panel)
      asm volatile("st.shared.v4.b32 [%0], {0, 0, 0, 0};" ::"r"(stage + panel * PANEL_BYTES + at) : "memory");
  asm volatile("fence.proxy.async.shared::cta; bar.sync %0, 128;" ::"r"(3 + warpgroup) : "memory");
}

// The warpgroups take turns at the tensor cores, so that one's softmax hides behind the other's matmuls.
INLINE void await_turn(int warpgroup) { asm volatile("bar.sync %0, 256;" ::"r"(1 + warpgroup) : "memory"); }
INLINE void end_turn(int warpgroup) { asm volatile("bar.arrive %0, 256;" ::"r"(2 - warpgroup) : "memory"); }

INLINE void attend(const Job& job, int window, const u32* q, unsigned short* out, Stages stages, u32& n) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), warpgroup = warp / 4, lane = threadIdx.x % 32;
  const int first_row = job.first_row + blockIdx.x % 2 * 128 + 16 * warp, row = first_row + lane / 4;
  const auto offset = [&](int row) {
    return ((long long)(job.query_start + min(row / GROUP, job.queries - 1)) * HEADS + job.kv_head * GROUP +
            row % GROUP) *
           DIM;
  };
  u32 queries[HEAD_BYTES / 8], weights[TILE / 4];
  float scores[TILE / 2], sum[DIM / 2] = {};
  Softmax softmax{{job.position(row), job.position(row + 8)}, window};
#pragma unroll
  for (int j = 0; j < 2; ++j) softmax.scales[j] = SCALE * read_query(q + offset(row + 8 * j) / 2, queries + j);

  const int earliest = job.position(first_row), latest = job.position(first_row + 15);
  const auto release = [&](u32 n, int part) {
    if (part > STORED_V && lane == 0) stages.ring(part).release(n);
    if (part <= STORED_V && lane < 2) stages.ring(part).release(n, lane);
  };
  const auto score = [&](u32 n) {
#pragma unroll
    for (int i = 0; i < HEAD_BYTES / 32; ++i)
      SCORE(queries + 4 * i, operand(stages.at(n, K)) + i / 4 * PANEL_BYTES / 16 + i % 4 * 2, int(i > 0));
  };
  const auto weigh = [&](u32 n) {
#pragma unroll
    for (int i = 0; i < TILE / 16; ++i) WEIGH(weights + 4 * i, operand(stages.at(n, V), PANEL_BYTES) + i * 128, 1);
  };
  const auto await_next = [&](int tile) {  // what the turn after this tile's needs
    stages.ring(V).await_full(n);
    if (tile + 1 < job.end_tile) stages.ring(K).await_full(n + 1);
  };
  const auto soften = [&](int tile, bool first) {
    if (tile * TILE + TILE - 1 > earliest || latest - tile * TILE >= window) softmax.mask(scores, tile * TILE);
    softmax.add(scores, weights, sum, first);
  };

  stages.ring(K).await_full(n);
  begin_wgmmas(), score(n), commit_wgmmas();
  await_wgmmas<0>(scores);
  release(n, K);
  soften(job.first_tile, true);
  await_next(job.first_tile);
  for (int tile = job.first_tile + 1; tile < job.end_tile; ++tile) {
    ++n;
    await_turn(warpgroup);
    begin_wgmmas(), score(n), weigh(n - 1), commit_wgmmas();
    end_turn(warpgroup);
    await_next(tile);  // here, where the warp is idle anyway
    await_wgmmas<0>(scores), pin(sum);
    release(n, K), release(n - 1, V);
    soften(tile, false);
  }
  if (job.end_tile * TILE > job.length) clear_from(job.length % TILE, stages.at(n, V), warpgroup);
  begin_wgmmas(), weigh(n), commit_wgmmas();
  await_wgmmas<0>(sum);
  release(n++, V);

#pragma unroll
  for (int j = 0; j < 2; ++j) {
    float total = softmax.total[j];
    for (int apart = 1; apart < 4; apart *= 2) total += __shfl_xor_sync(~0u, total, apart);
    const float share = __fdividef(1, total);
    const auto pair = [&](int i) { return narrow(sum[i] * share, sum[i + 1] * share); };
#pragma unroll
    for (int i = 0; i < DIM / 16; ++i)
      write_strip(out + offset(row + 8 * j) + 16 * i, pair(8 * i + 2 * j), pair(8 * i + 2 * j + 4),
                  row + 8 * j < job.queries * GROUP);
  }
}

extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
    prefill(const __grid_constant__ TensorMap keys, const __grid_constant__ TensorMap values, const u32* q,
            unsigned short* out, const int* query_starts, const int* key_starts, const int* lengths, const int* spare,
            int spans, int window) {
  const int pairs = gridDim.x / 2 - (spare && *spare ? gridDim.x / 6 : 0);
  if (blockIdx.x / 2 >= pairs) return;
  const Stages stages{shared_memory()};
  Jobs jobs{query_starts, key_starts, lengths, spans, window, pairs};
  if (threadIdx.x == 0) {  // with the warps that read each, in both blocks unless it is widened
    stages.ring(K).open(16), stages.ring(STORED_V).open(FP8 ? 6 : 16);
    if (FP8) stages.ring(V).open(8, 3);
  }
  sync_pair();
  wait_for_earlier();
  let_next_start();
  if (threadIdx.x >= 256) {
    give_registers();
    if (threadIdx.x == 256) feed(keys, values, jobs, stages);
    if (FP8 && threadIdx.x >= 288) widen_values(jobs, stages);
    __syncwarp();
    sync_pair();
  } else {
    take_registers();
    if (threadIdx.x >= 128) end_turn(1);
    Job job;
    for (u32 n = 0; jobs.next(job);) attend(job, window, q, out, stages, n);
    sync_pair();  // the other block may yet release a stage of this one
  }
}
