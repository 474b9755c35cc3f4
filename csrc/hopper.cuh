// Wrappers for the Hopper instructions that the kernels share. NVRTC compiles them, so they use no CUDA header.
// Addresses in shared memory are plain 32-bit integers.
//
// Every launcher defines two macros:
//   DTYPE  the activations' type as PTX names it: "bf16" or "f16"
//   FP8    1 if the weights or the cache are in e4m3, and otherwise 0
// A kernel may define MMA_DTYPE before it includes this file, if its 16-bit MMAs use another type than DTYPE.

#ifndef MMA_DTYPE
#define MMA_DTYPE DTYPE
#endif

using u32 = unsigned;
using u64 = unsigned long long;

#define INLINE __device__ __forceinline__

// The address of the block's dynamic shared memory. It is aligned for the 128-byte swizzle.
INLINE u32 shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return __cvta_generic_to_shared(memory);
}

// Programmatic dependent launch. workers/kernels/triton_ops/pdl.py explains it.
INLINE void pdl_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }
INLINE void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// The mbarriers of a ring of SIZE stages, between a producer that fills them and consumers that read them, as in
// CUTLASS's PipelineTmaAsync. `n` counts the loads since the kernel began, which gives both the stage and its phase.
template <int SIZE>
struct Pipeline {
  u32 barriers;

  INLINE u32 full_barrier(u32 n) const { return barriers + n % SIZE * 16; }
  INLINE u32 empty_barrier(u32 n) const { return full_barrier(n) + 8; }

  // The arguments are the numbers of arrivals that make a stage empty, and that make it full.
  INLINE void init(int consumers, int producers = 1) const {
    for (int n = 0; n < SIZE; ++n) {
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(full_barrier(n)), "r"(producers));
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(empty_barrier(n)), "r"(consumers));
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  INLINE void producer_acquire(u32 n) const { wait(empty_barrier(n), n / SIZE % 2 ^ 1); }
  INLINE void consumer_wait(u32 n) const { wait(full_barrier(n), n / SIZE % 2); }

  // The stage will be full once TMA has written this many bytes.
  INLINE void producer_expect(u32 n, u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(full_barrier(n)), "r"(bytes) : "memory");
  }

  // For a producer that has written the stage itself, without TMA.
  INLINE void producer_commit(u32 n) const {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(full_barrier(n)) : "memory");
  }

  INLINE void consumer_release(u32 n) const {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(empty_barrier(n)) : "memory");
  }

  // Releases the stage in the block that has this rank in the cluster.
  INLINE void consumer_release(u32 n, u32 rank) const {
    asm volatile(
        "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [there]; }"
        :
        : "r"(empty_barrier(n)), "r"(rank)
        : "memory");
  }

 private:
  static INLINE void wait(u32 barrier, u32 phase) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }"
                 :
                 : "r"(barrier), "r"(phase)
                 : "memory");
  }
};

// L2 cache policies. Data that is read only once streams a few percent faster with evict_first.
#define POLICY(name)                                                     \
  INLINE u64 name() {                                                    \
    u64 policy;                                                          \
    asm("createpolicy.fractional.L2::" #name ".b64 %0;" : "=l"(policy)); \
    return policy;                                                       \
  }
POLICY(evict_first)
POLICY(evict_normal)

// CUtensorMap. workers/kernels/hopper/operands.py makes them.
struct alignas(64) TensorMap {
  char opaque[128];
};

INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

#define TMA_2D "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define TMA_OPERANDS "r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier), "l"(policy)

// Copies the box at that column and row to shared memory. Rows beyond the tensor come as zeros, but slowly.
INLINE void tma_load(u32 to, const TensorMap& map, int column, int row, u32 barrier, u64 policy) {
  asm volatile(TMA_2D ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;" ::TMA_OPERANDS : "memory");
}

// The same for a map from `groups_map`, whose box begins at that panel and that group.
INLINE void tma_load_groups(u32 to, const TensorMap& map, int column, int row, u32 barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%6, %6, %2, %6, %3}], [%4], %5;"
      :
      : TMA_OPERANDS, "r"(0)
      : "memory");
}

// Copies the box to the same address in both blocks of a cluster of two.
INLINE void tma_load_multicast(u32 to, const TensorMap& map, int column, int row, u32 barrier, u64 policy) {
  asm volatile(TMA_2D ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %6, %5;"
               :
               : TMA_OPERANDS, "h"((unsigned short)3)
               : "memory");
}

INLINE void cluster_sync() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

// In a block of three warpgroups, the producer gives most of its registers to the two consumers.
INLINE void warpgroup_reg_dealloc() { asm volatile("setmaxnreg.dec.sync.aligned.u32 56;"); }
INLINE void warpgroup_reg_alloc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 224;"); }

// wgmma's descriptor of an operand in shared memory: swizzled rows of 128 bytes, with `group_bytes` from one group of
// eight rows to the next. A transposed operand has its next 64 columns `panel_bytes` further on.
INLINE u64 smem_descriptor(u32 address, u32 panel_bytes = 16, u32 group_bytes = 1024) {
  return (address & 0x3ffff) >> 4 | u64(panel_bytes >> 4) << 16 | u64(group_bytes >> 4) << 32 | 1ull << 62;
}

// Keeps the compiler from moving any use of these registers across this point.
template <int SIZE>
INLINE void fence_operand(float (&values)[SIZE]) {
#pragma unroll
  for (int i = 0; i < SIZE; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all the committed groups but the last PENDING.
template <int PENDING>
INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

template <int PENDING, int SIZE>
INLINE void wgmma_wait(float (&results)[SIZE]) {
  wgmma_wait<PENDING>();
  fence_operand(results);
}

// Stores a *strip*: 16 columns of one row of an accumulator. Each of four threads holds two of the first eight columns
// in `left` and two of the last eight in `right`. Neighbours swap, so that each thread stores four adjacent columns.
INLINE void store_strip(unsigned short* strip, u32 left, u32 right, bool in_bounds = true) {
  const bool odd = threadIdx.x % 2;
  const u32 got = __shfl_xor_sync(~0u, odd ? left : right, 1);
  if (in_bounds)
    *reinterpret_cast<uint2*>(strip + odd * 8 + (threadIdx.x & 2) * 2) = odd ? uint2{got, right} : uint2{left, got};
}

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

constexpr float LOG2_E = 1.442695041f;

// A capped score, with an error of up to 2^-11 of it. The two arguments are in the same units.
INLINE float capped(float score, float cap) {
  score *= 1 / cap;
  asm("tanh.approx.f32 %0, %0;" : "+f"(score));
  return score * cap;
}

// One warp's [16, 8] += [16, 16] @ [16, 8].
INLINE void mma(float (&acc)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." MMA_DTYPE "." MMA_DTYPE
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

INLINE float sigmoid(float x) {
  x = 1 + fast_exp2(x * -LOG2_E);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float silu_mul(float gate, float up) { return gate * sigmoid(gate) * up; }

// GELU's tanh form has the factor (1 + tanh(z)) / 2, which equals sigmoid(2z).
INLINE float gelu_mul(float gate, float up) {
  return gate * sigmoid(1.595769122f * (gate + 0.044715f * gate * gate * gate)) * up;
}

// Rounds two floats to DTYPE, in one register.
INLINE u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn." DTYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Rounds two floats to MMA_DTYPE, in one register. It saturates.
INLINE u32 pack_for_mma(float low, float high) {
  u32 pair;
  asm("cvt.rn.satfinite." MMA_DTYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Converts the low or the high half of four FP8 numbers to two of MMA_DTYPE.
INLINE u32 upcast_fp8(u32 four, int half) {
  u32 pair;
  if (MMA_DTYPE[0] == 'f') {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)(four >> 16 * half)));
  } else {  // No instruction gives bfloat16. Move the bits into place, and multiply by 2^120 for the exponent's bias.
    pair = __byte_perm(four, 0, half ? 0x3424 : 0x1404);
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(pair & 0x80008000 | pair >> 4 & 0x07f007f0), "r"(0x7b807b80));
  }
  return pair;
}

// The inverse of `pack`.
INLINE float2 unpack(u32 pair) {
  // bfloat16 uses shifts, because with cvt the compiler keeps each half of a pair in a register of its own.
  if (DTYPE[0] == 'b') return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  float2 floats;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(floats.x), "=f"(floats.y)
      : "r"(pair));
  return floats;
}

// The dense matmuls take their activation as an argument, `gated`: 0 for none, 1 for SiLU and 2 for GELU.
INLINE float gated_mul(int gated, float gate, float up) {
  const float slope = gated == 2 ? 1.595769122f + 0.071354816f * gate * gate : 1;
  return gate * sigmoid(slope * gate) * up;
}
