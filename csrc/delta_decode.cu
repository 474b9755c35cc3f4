// A Gated DeltaNet layer on Hopper, for requests that decode. workers/kernels/hopper/delta_decode.py launches it.
//
// A block takes one value head of one request at a time. TMA fetches its state while the convolution is computed.
// A thread then holds one column of the state in registers, so the recurrence needs no exchange between threads.
// Meanwhile TMA fetches the next state. Three blocks share an SM.
//
// With DRAFTS, a request has a run of up to four tokens. The first is certain, so it goes into the state. The drafts
// become the head's deferred updates (see workers/recurrent/deferred_updates.py), which are easy to take back. The
// convolution's state is left as it is, and the run's inputs are saved for advancing it later.
//
// The launcher defines DRAFTS, K_HEADS, V_HEADS, CONV_SLOT_STRIDE, SLOT_STRIDE, DEFERRED, UPDATE_SIZE and L2_EPS.

#include "hopper.cuh"

constexpr int DIM = 128, PAST = 3;  // of every head; tokens in the convolution's state
constexpr int TOKENS = DRAFTS ? DEFERRED + 1 : 1, STATE_BYTES = DIM * DIM * 4;
constexpr int CHANNELS = (2 * K_HEADS + V_HEADS) * DIM, GROUP = V_HEADS / K_HEADS;
constexpr int PRODUCER = 64;  // the thread that starts the copies; its warp has the least else to wait for
enum { Q, K, V };

using half = unsigned short;

struct Params {
  const half *qkv, *z, *b, *a, *conv;
  const float *a_log, *dt_bias, *norm;
  half* conv_states;
  const int *table, *req_ids, *positions;  // the table is `runs` with DRAFTS, and otherwise `RecurrentInputs.sizes`
  u32* readers;                            // [requests, K_HEADS, 2]: zeros before the kernel, and after it
  half *saved, *out;
  int qkv_stride, z_stride, b_stride, a_stride, saved_stride;
  float eps;
};

struct Run {
  long long row, req_id;
  int index, tokens, first_saved;
  bool resumes;
};

struct alignas(16) Shared {
  float vectors[3][TOKENS][DIM];  // Q, K and V. Each token's output replaces its V.
  float updates[DEFERRED][UPDATE_SIZE];
  float log_decay[TOKENS], beta[TOKENS];
};

INLINE float warp_sum(float x) {
  for (int offset = 16; offset; offset /= 2) x += __shfl_xor_sync(~0u, x, offset);
  return x;
}

INLINE uint2 load_four(const half* from) { return __ldcg(reinterpret_cast<const uint2*>(from)); }
INLINE void store_four(half* to, uint2 four) { *reinterpret_cast<uint2*>(to) = four; }
INLINE float element(uint2 four, int i) {
  const float2 two = unpack(i < 2 ? four.x : four.y);
  return i % 2 ? two.y : two.x;
}

// One warp applies the convolution, SiLU and the L2 norm to the head's Q, K or V. A lane has four channels.
INLINE void convolve(const Params& params, const Run& run, int head, int which, Shared& shared) {
  const int lane = threadIdx.x % 32, channel = (which * K_HEADS + (which == V ? head : head / GROUP)) * DIM + 4 * lane;
  half* conv_state = params.conv_states + run.req_id * CONV_SLOT_STRIDE + channel;
  uint2 window[PAST + TOKENS] = {}, taps[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) taps[i] = load_four(params.conv + (channel + i) * (PAST + 1));
#pragma unroll
  for (int t = 0; t < PAST; ++t)
    if (run.resumes) window[t] = load_four(conv_state + t * CHANNELS);
  pdl_wait();
#pragma unroll
  for (int t = 0; t < TOKENS; ++t)
    if (t < run.tokens) window[PAST + t] = load_four(params.qkv + (run.row + t) * params.qkv_stride + channel);
#pragma unroll
  for (int t = 0; t < TOKENS; ++t) {
    float x[4] = {}, squares = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int tap = 0; tap <= PAST; ++tap) x[i] += element(window[t + tap], i) * element(taps[i], tap);
      x[i] *= sigmoid(x[i]), squares += x[i] * x[i];
    }
    const float scale = which == V ? 1 : rsqrtf((warp_sum(squares) + L2_EPS) * (which == Q ? DIM : 1));
    reinterpret_cast<float4*>(shared.vectors[which][t])[lane] = {x[0] * scale, x[1] * scale, x[2] * scale,
                                                                 x[3] * scale};
    if (DRAFTS && t < run.tokens)
      store_four(params.saved + (run.first_saved + t) * params.saved_stride + channel, window[PAST + t]);
  }
  // GROUP blocks read a key head's convolution state. The last of them to have used it writes it.
  bool writes = !DRAFTS;
  if (writes && which != V) {
    u32* counter = params.readers + (run.index * K_HEADS + head / GROUP) * 2 + which;
    __syncwarp();
    writes = __shfl_sync(~0u, lane == 0 && atomicInc(counter, GROUP - 1) == GROUP - 1, 0);
  }
#pragma unroll
  for (int t = 0; t < PAST; ++t)
    if (writes) store_four(conv_state + t * CHANNELS, window[t + 1]);
}

// Another warp fetches the head's deferred updates, and works out each token's decay and beta.
INLINE void fetch_updates(const Params& params, const Run& run, int head, const float* updates, Shared& shared) {
  const int lane = threadIdx.x % 32;
  const float a_log = params.a_log[head], dt_bias = params.dt_bias[head];
  constexpr int FOURS = DEFERRED * UPDATE_SIZE / 4, EACH = (FOURS + 31) / 32;
  float4 rows[EACH] = {};  // Every load is issued before any is waited for.
#pragma unroll
  for (int i = 0; i < EACH; ++i)
    if (run.resumes && 32 * i + lane < FOURS)
      rows[i] = __ldcg(reinterpret_cast<const float4*>(updates) + 32 * i + lane);
  pdl_wait();
  const long long row = run.row + min(lane, run.tokens - 1);
  const half a = __ldcg(params.a + row * params.a_stride + head), b = __ldcg(params.b + row * params.b_stride + head);
#pragma unroll
  for (int i = 0; i < EACH; ++i)
    if (32 * i + lane < FOURS) reinterpret_cast<float4*>(shared.updates)[32 * i + lane] = rows[i];
  if (lane < run.tokens) {
    const float x = unpack(a).x + dt_bias;
    shared.beta[lane] = sigmoid(unpack(b).x);
    shared.log_decay[lane] = -__expf(a_log) * (fmaxf(x, 0) + log1pf(__expf(-fabsf(x))));
  }
}

// It is volatile, or the compiler would keep a whole vector in registers from one use to the next.
INLINE float4 load_shared(const float* from) {
  float4 four;
  asm volatile("ld.volatile.shared.v4.f32 {%0,%1,%2,%3}, [%4];"
               : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w)
               : "r"(u32(__cvta_generic_to_shared(from)))
               : "memory");
  return four;
}

INLINE float dot(const float (&column)[DIM], const float* vector) {
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < DIM; i += 4) {
    const float4 four = load_shared(vector + i);
    sums[0] += column[i] * four.x, sums[1] += column[i + 1] * four.y;
    sums[2] += column[i + 2] * four.z, sums[3] += column[i + 3] * four.w;
  }
  return sums[0] + sums[1] + sums[2] + sums[3];
}

INLINE void apply_update(float (&column)[DIM], float decay, const float* k, float update) {
#pragma unroll
  for (int i = 0; i < DIM; i += 4) {
    const float4 four = load_shared(k + i);
    const float ks[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int j = 0; j < 4; ++j) column[i + j] = fmaf(ks[j], update, column[i + j] * decay);
  }
}

INLINE void recur(const Run& run, float (&column)[DIM], float* state, float* updates, Shared& shared) {
  const int v = threadIdx.x;
  int deferred = 0;
#pragma unroll 1
  for (; deferred < DEFERRED && shared.updates[deferred][2 * DIM + 1] != 0; ++deferred) {
    const float* row = shared.updates[deferred];
    apply_update(column, __expf(row[2 * DIM]), row, row[DIM + v]);
  }
#pragma unroll 1
  for (int t = 0; t < run.tokens; ++t) {
    const float *k = shared.vectors[K][t], decay = __expf(shared.log_decay[t]);
    const float update = shared.beta[t] * (shared.vectors[V][t][v] - decay * dot(column, k));
    apply_update(column, decay, k, update);
    shared.vectors[V][t][v] = dot(column, shared.vectors[Q][t]);
    const auto write_row = [&](int n, float its_k, float its_update, float log_decay, float is_used) {
      float* row = updates + n * UPDATE_SIZE;
      row[v] = its_k, row[DIM + v] = its_update;
      if (v < 2) row[2 * DIM + v] = v ? is_used : log_decay;
    };
    if (t == 0 && (DRAFTS || deferred == DEFERRED || !run.resumes)) {
#pragma unroll
      for (int i = 0; i < DIM; ++i) __stcs(state + i * DIM + v, column[i]);
      for (int n = run.tokens - 1; n < DEFERRED; ++n) write_row(n, 0, 0, 0, 0);
      deferred = 0;
    } else {
      write_row(deferred++, k[v], update, shared.log_decay[t], 1);
    }
  }
}

// One warp applies the gated norm to a token's output.
INLINE void write_output(const Params& params, long long row, int head, const float* result) {
  const int lane = threadIdx.x % 32, column = head * DIM + 4 * lane;
  const uint2 gates = load_four(params.z + row * params.z_stride + column);
  const float4 y = reinterpret_cast<const float4*>(result)[lane];
  const float4 norm = reinterpret_cast<const float4*>(params.norm)[lane];
  const float scale = rsqrtf(warp_sum(y.x * y.x + y.y * y.y + y.z * y.z + y.w * y.w) / DIM + params.eps);
  const auto gated = [&](int i, float x) { return silu_mul(element(gates, i), x * scale); };
  store_four(params.out + row * V_HEADS * DIM + column, {pack(gated(0, y.x * norm.x), gated(1, y.y * norm.y)),
                                                         pack(gated(2, y.z * norm.z), gated(3, y.w * norm.w))});
}

INLINE Run run_at(const Params& params, int index) {
  if (DRAFTS) {
    const int* run = params.table + 4 * index;
    return {run[0], run[1] ? run[2] : -1, index, run[1], run[3], true};
  }
  const int row = params.table[1] + index;
  return {row, params.req_ids[row], index, 1, 0, params.positions[row] > 0};
}

// The kernel is persistent. Only earlier steps have written the states, so the first ones can be loading while the
// projection still runs.
extern "C" __global__ void __launch_bounds__(DIM, 3)
    delta_decode(const half* qkv, const half* z, const half* b, const half* a, const half* conv, const float* a_log,
                 const float* dt_bias, const float* norm, float eps, half* conv_states, float* states, float* updates,
                 const int* table, const int* req_ids, const int* positions, u32* readers, half* saved, half* out,
                 int qkv_stride, int z_stride, int b_stride, int a_stride, int saved_stride, int runs) {
  __shared__ Shared shared;
  pdl_launch_dependents();
  // clang-format off
  const Params params{qkv, z, b, a, conv, a_log, dt_bias, norm, conv_states, table, req_ids, positions, readers, saved,
                      out, qkv_stride, z_stride, b_stride, a_stride, saved_stride, eps};
  // clang-format on
  const u32 smem = shared_memory();
  const Pipeline<1> pipeline{smem + STATE_BYTES};
  const int warp = threadIdx.x / 32, count = DRAFTS ? runs : table[2] - table[1];
  const int items = count * V_HEADS;

  // The state of the block's first item from `index` on that is not padding, or null.
  const auto state_from = [&](int index) -> const float* {
    for (; index < items; index += gridDim.x)
      if (const long long req_id = run_at(params, index / V_HEADS).req_id; req_id >= 0)
        return states + req_id * SLOT_STRIDE + index % V_HEADS * DIM * DIM;
    return nullptr;
  };
  const auto fetch = [&](const float* state) {
    if (!state) return;
    pipeline.producer_expect(0, STATE_BYTES);
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
        :
        : "r"(smem), "l"(state), "r"(STATE_BYTES), "r"(pipeline.full_barrier(0)), "l"(evict_first())
        : "memory");
  };
  if (threadIdx.x == PRODUCER) pipeline.init(1), fetch(state_from(blockIdx.x));

  for (int index = blockIdx.x, n = 0; index < items; index += gridDim.x) {
    const Run run = run_at(params, index / V_HEADS);
    const int head = index % V_HEADS;
    if (run.req_id < 0) {  // padding
      pdl_wait();
      if (!DRAFTS) out[(run.row * V_HEADS + head) * DIM + threadIdx.x] = 0;
      continue;
    }
    float* own_updates = updates + run.req_id * SLOT_STRIDE + head * DEFERRED * UPDATE_SIZE;
    if (warp <= V) convolve(params, run, head, warp, shared);
    else fetch_updates(params, run, head, own_updates, shared);
    const float* next_state = threadIdx.x == PRODUCER ? state_from(index + gridDim.x) : nullptr;
    __syncthreads();

    pipeline.consumer_wait(n++);
    const float* fetched = static_cast<const float*>(__cvta_shared_to_generic(smem));
    float column[DIM];
#pragma unroll
    for (int i = 0; i < DIM; ++i) column[i] = run.resumes ? fetched[i * DIM + threadIdx.x] : 0;
    __syncthreads();
    fetch(next_state);

    recur(run, column, states + run.req_id * SLOT_STRIDE + head * DIM * DIM, own_updates, shared);
    __syncthreads();
    if (warp < run.tokens) write_output(params, run.row + warp, head, shared.vectors[V][warp]);
    __syncthreads();
  }
  pdl_wait();  // even with no requests, this kernel must not finish before the one before it
}
