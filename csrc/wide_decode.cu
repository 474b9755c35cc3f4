// Split-KV decode attention with values of 512. workers/kernels/hopper/wide_attention.py launches it, and
// wide_attention.cuh has its inner loop. It does the work of both `split_kv_kernel` and `shared_prefix_kernel` in
// workers/kernels/triton_ops/decode_attention.py, which defines the terms. Its partial outputs are in DTYPE.
//
// Each partition has a block for each KV head. A segment fills only GROUP of the block's 64 rows, which costs nothing,
// since the tensor cores still outrun memory. A shared prefix's segment fills the others with more requests.
// In latent attention all heads read the same keys, and KV_HEADS is more than 1 only if they need several blocks.
//
// The launcher also defines SLOT_TOKENS.

constexpr int CLUSTER = 1;
#include "wide_attention.cuh"

#include "segments.cuh"

struct PrefixSegment {
  int req_id, start, end, first_member, members;
  int partial;  // which of each member's partials it writes
};

struct Member {
  int row, first_partial;
};

struct Outputs {
  unsigned short *out, *partial_out;
  float* partial_lse;
};

struct DecodeWork {
  static constexpr int window = 0x7fffffff;  // a segment begins within its query's window

  int kv_head, first_token, tokens;
  bool is_read_again;
  const Member* members;  // of a shared prefix, or null
  int requests, own_row, partial;
  Outputs outputs;

  INLINE int position(int) const { return tokens - 1; }
  INLINE int head(int row) const { return kv_head * GROUP + row % GROUP; }

  INLINE int query(int row) const {
    return row / GROUP < requests ? (members ? members[row / GROUP].row : own_row) * HEADS + head(row) : -1;
  }

  INLINE Result result(int row) const {
    if (partial < 0) return {outputs.out + (long long)query(row) * DIM, nullptr};
    const int index = (partial + (members ? members[row / GROUP].first_partial : 0)) * HEADS + head(row);
    return {outputs.partial_out + index * DIM, outputs.partial_lse + index};
  }
};

// A partition has its own segments, and takes turns with the others at the prefixes'. Those are bound by arithmetic and
// not by memory, so half of the partitions begin with them, and the other half end with them.
struct DecodeScheduler {
  const Segment *segment, *segments_end;
  const PrefixSegment* prefixes;
  int prefix, num_prefixes;
  const Member* members;
  Outputs outputs;

  INLINE bool has_prefix() const { return prefix < num_prefixes && prefixes[prefix].members; }  // padding comes last

  INLINE bool next(DecodeWork& work) {
    const int kv_head = blockIdx.x % KV_HEADS;
    if ((blockIdx.x / KV_HEADS % 2 || segment == segments_end) && has_prefix()) {
      const auto [req_id, start, end, first_member, requests, partial] = prefixes[prefix];
      work = {kv_head, req_id * SLOT_TOKENS + start, end - start, true, members + first_member, requests, 0, partial};
      prefix += gridDim.x / KV_HEADS;
    } else if (segment < segments_end) {
      const auto [row, req_id, start, end, partial] = *segment++;
      work = {kv_head, req_id * SLOT_TOKENS + start, end - start, LATENT && KV_HEADS > 1, nullptr, 1, row, partial};
    } else {
      return false;
    }
    work.outputs = outputs;
    return true;
  }
};

// L2 may fetch a tile before the kernels that write it have ended, since it sees their writes.
INLINE void prefetch_tile(CacheTensor cache, const DecodeWork& work, int first) {
#pragma unroll 1
  for (int token = first + threadIdx.x % 32; token < min(first + TILE, work.tokens); token += 32)
    for (int panel = 0; panel < PANELS; ++panel)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(cache.head(work, token) + panel * 128)));
}

INLINE void producer(CacheTensor keys, CacheTensor values, DecodeScheduler scheduler, Waits waits, SharedMemory smem) {
  DecodeWork work;
  for (u32 n = 0; scheduler.next(work);)
    for (int first = 0; first < work.tokens; first += TILE) {
      if (waits == ALL || (waits == LAST_TOKENS && first + TILE >= work.tokens)) {
        prefetch_tile(keys, work, first);
        if (!LATENT) prefetch_tile(values, work, first);
        pdl_wait();
        waits = NOTHING;
      }
      load_tiles(keys, values, work, first, smem, n);
    }
  wait_for_copies();  // they must not outlive their threads
}

extern "C" __global__ void __launch_bounds__(384, 1)
    wide_decode(const __grid_constant__ TensorMap key_map, const __grid_constant__ TensorMap value_map,
                const char* key_address, const char* value_address, int token_stride, const unsigned short* q,
                unsigned short* partial_out, float* partial_lse, unsigned short* out, const int* partition_starts,
                const Segment* segments, const PrefixSegment* prefixes, int num_prefixes, const Member* members,
                Waits waits) {
  pdl_launch_dependents();
  const SharedMemory smem{shared_memory()};
  const int partition = blockIdx.x / KV_HEADS;
  if (threadIdx.x == 256) prefetch_map(key_map), prefetch_map(value_map);
  const Segment *first = segments + partition_starts[partition], *end = segments + partition_starts[partition + 1];
  const Outputs outputs{out, partial_out, partial_lse};
  const DecodeScheduler scheduler{first, end, prefixes, partition, num_prefixes, members, outputs};
  if (threadIdx.x == 0) smem.init();
  __syncthreads();
  if (threadIdx.x >= 256) {
    warpgroup_reg_dealloc();
    const CacheTensor keys{key_map, key_address, token_stride}, values{value_map, value_address, token_stride};
    if (threadIdx.x < 288) producer(keys, values, scheduler, waits, smem);
  } else {
    warpgroup_reg_alloc();
    DecodeWork work;
    // Looking at the first work also brings its tables into L1 before the wait.
    if (DecodeScheduler(scheduler).next(work) && work.query(0) >= 0 && waits != NOTHING) pdl_wait();
    consumers<DecodeWork>(scheduler, q, smem);
    // One block must wait. Otherwise this kernel could end, and the next one run, before the previous one ends.
    if (blockIdx.x == gridDim.x - 1) pdl_wait();
  }
}
