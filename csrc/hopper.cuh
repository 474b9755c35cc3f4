// Hopper's instructions that the kernels share. NVRTC compiles them, so no CUDA header is needed.
// Addresses in shared memory are plain integers.
//
// Every launcher defines HALF, the activations' type as PTX names it ("bf16" or "f16"), and FP8, which is 1 if the
// weights or the cache are in e4m3. A kernel may define FACTOR, if its 16-bit matmuls take the other type.

#ifndef FACTOR
#define FACTOR HALF
#endif

using u32 = unsigned;
using u64 = unsigned long long;

#define INLINE __device__ __forceinline__

// The shared memory that the launch gave. Its alignment suits the 128-byte swizzle.
INLINE u32 shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return __cvta_generic_to_shared(memory);
}

// See workers/kernels/chain.py.
INLINE void let_next_start() { asm volatile("griddepcontrol.launch_dependents;"); }
INLINE void wait_for_earlier() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// A ring of buffers between the thread that fills them and the warps that empty them. n counts the loads so far.
template <int SIZE>
struct Ring {
  u32 barriers;

  INLINE u32 full(u32 n) const { return barriers + n % SIZE * 16; }
  INLINE u32 empty(u32 n) const { return full(n) + 8; }

  INLINE void open(int readers, int writers = 1) const {
    for (int n = 0; n < SIZE; ++n) {
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(full(n)), "r"(writers));
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(empty(n)), "r"(readers));
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  INLINE void await_empty(u32 n) const { await(empty(n), n / SIZE % 2 ^ 1); }
  INLINE void await_full(u32 n) const { await(full(n), n / SIZE % 2); }

  INLINE void expect(u32 n, u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(full(n)), "r"(bytes) : "memory");
  }

  INLINE void fill(u32 n) const { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(full(n)) : "memory"); }
  INLINE void release(u32 n) const { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(empty(n)) : "memory"); }

  // The same, in the ring of the cluster's block of that rank.
  INLINE void release(u32 n, u32 rank) const {
    asm volatile(
        "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [there]; }"
        :
        : "r"(empty(n)), "r"(rank)
        : "memory");
  }

 private:
  static INLINE void await(u32 barrier, u32 phase) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }"
                 :
                 : "r"(barrier), "r"(phase)
                 : "memory");
  }
};

// Hints for L2. What is read only once streams a few percent faster if it goes first.
#define POLICY(name, kind)                                              \
  INLINE u64 name() {                                                   \
    u64 policy;                                                         \
    asm("createpolicy.fractional.L2::" kind ".b64 %0;" : "=l"(policy)); \
    return policy;                                                      \
  }
POLICY(read_once, "evict_first")
POLICY(read_again, "evict_normal")

struct alignas(64) TensorMap {
  char opaque[128];
};

INLINE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// The map's box, from that column and row on. Rows beyond the tensor come as zeros, but slowly.
#define COPY_BOX "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define BOX_OPERANDS "r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier), "l"(policy)

INLINE void copy(u32 to, const TensorMap& map, int column, int row, u32 barrier, u64 policy) {
  asm volatile(COPY_BOX ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;" ::BOX_OPERANDS : "memory");
}

// To the same place in both blocks of a cluster of two.
INLINE void copy_to_pair(u32 to, const TensorMap& map, int column, int row, u32 barrier, u64 policy) {
  asm volatile(COPY_BOX ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %6, %5;"
               :
               : BOX_OPERANDS, "h"((unsigned short)3)
               : "memory");
}

INLINE void sync_pair() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

// In a block of three warpgroups, the one that loads gives most of its registers to the two that multiply.
INLINE void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 56;"); }
INLINE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 224;"); }

// How wgmma finds an operand: rows of 128 bytes, swizzled, with 1,024 bytes from one group of eight to the next.
// A transposed one goes on with its next 64 columns `panel` bytes further.
INLINE u64 operand(u32 address, u32 panel = 16) {
  return (address & 0x3ffff) >> 4 | u64(panel >> 4) << 16 | 64ull << 32 | 1ull << 62;
}

// The compiler moves no use of these across it.
template <int SIZE>
INLINE void pin(float (&values)[SIZE]) {
#pragma unroll
  for (int i = 0; i < SIZE; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

INLINE void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// All but the last RUNNING that were committed.
template <int RUNNING>
INLINE void await_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING) : "memory");
}

template <int RUNNING, int SIZE>
INLINE void await_wgmmas(float (&results)[SIZE]) {
  await_wgmmas<RUNNING>();
  pin(results);
}

// 16 columns of a row, of which four threads hold two in each half. Neighbours swap, so that each writes four in a row.
INLINE void write_strip(unsigned short* strip, u32 left, u32 right, bool wanted = true) {
  const bool odd = threadIdx.x % 2;
  const u32 got = __shfl_xor_sync(~0u, odd ? left : right, 1);
  if (wanted)
    *reinterpret_cast<uint2*>(strip + odd * 8 + (threadIdx.x & 2) * 2) = odd ? uint2{got, right} : uint2{left, got};
}

INLINE float exp_2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// [16, 8] += [16, 16] @ [16, 8], across a warp.
INLINE void multiply(float (&sum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." FACTOR "." FACTOR
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

INLINE float gated(float gate, float up) {
  float sigmoid = 1 + exp_2(gate * -1.442695041f);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(sigmoid));
  return gate * sigmoid * up;
}

INLINE u32 narrow(float low, float high) {
  u32 pair;
  asm("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE u32 factors(float low, float high) {
  u32 pair;
  asm("cvt.rn.satfinite." FACTOR "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Two of the four FP8 numbers, as factors.
INLINE u32 unpack(u32 four, int half) {
  u32 pair;
  if (FACTOR[0] == 'f') {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)(four >> 16 * half)));
  } else {  // there is no instruction: move the bits into place, and make up for the exponent's bias
    pair = __byte_perm(four, 0, half ? 0x3424 : 0x1404);
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(pair & 0x80008000 | pair >> 4 & 0x07f007f0), "r"(0x7b807b80));
  }
  return pair;
}

INLINE float2 widen(u32 pair) {
  // Given cvt from bfloat16, the compiler keeps each half of a pair in a register of its own.
  if (HALF[0] == 'b') return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  float2 wide;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(wide.x), "=f"(wide.y)
      : "r"(pair));
  return wide;
}
