// Causal attention with values of 512, for spans of many queries. workers/kernels/hopper/wide_attention.py launches it,
// and wide_attention.cuh has its inner loop.
//
// With only 64 rows in a block, L2 could not deliver K and V as fast as the tensor cores use them. So a cluster of two
// blocks takes 128 rows, and each block multicasts half of every tile. Like prefill.cu, this kernel lets the next one
// start only after its own inputs are ready, and can leave a third of the SMs to decode attention.

constexpr int CLUSTER = 2;
#include "wide_attention.cuh"

constexpr int WORK_ROWS = CLUSTER * ROWS, KV_BYTES = LOADS * 2 * KEY_DIM;
#include "tile_scheduler.cuh"

// This block's half of a work tile.
struct PrefillWork {
  static constexpr bool is_read_again = true;

  WorkTile tile;
  int kv_head, first_token, tokens, window;
  unsigned short* out;

  INLINE int in_span(int row) const { return tile.first_row + blockIdx.x % CLUSTER * ROWS + row; }
  INLINE int position(int row) const { return tile.position(in_span(row)) - tile.first_tile * TILE; }
  INLINE Result result(int row) const { return {out + (long long)query(row) * DIM, nullptr}; }

  INLINE int query(int row) const {
    const int token = in_span(row) / GROUP;
    return token < tile.queries ? (tile.query_start + token) * HEADS + kv_head * GROUP + in_span(row) % GROUP : -1;
  }
};

struct PrefillScheduler {
  TileScheduler tiles;
  unsigned short* out;

  INLINE bool next(PrefillWork& work) {
    WorkTile tile;
    if (!tiles.next(tile)) return false;
    const int first = tile.first_tile * TILE, end = min(tile.end_tile * TILE, tile.length);
    work = {tile, tile.kv_head, tile.key_start + first, end - first, tiles.window, out};
    return true;
  }
};

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(384, 1)
    wide_prefill(const __grid_constant__ TensorMap key_map, const __grid_constant__ TensorMap value_map,
                 const char* key_address, const char* value_address, int token_stride, const unsigned short* q,
                 unsigned short* out, const int* query_starts, const int* key_starts, const int* lengths,
                 const int* reserve_sms, int spans, int window) {
  const int clusters = working_clusters(reserve_sms);
  if (blockIdx.x / CLUSTER >= clusters) return;
  const SharedMemory smem{shared_memory()};
  PrefillScheduler scheduler{{query_starts, key_starts, lengths, spans, KV_HEADS, window, clusters}, out};
  if (threadIdx.x == 0) smem.init();
  cluster_sync();
  pdl_wait();
  pdl_launch_dependents();
  if (threadIdx.x >= 256) {
    warpgroup_reg_dealloc();
    const CacheTensor keys{key_map, key_address, token_stride}, values{value_map, value_address, token_stride};
    PrefillWork work;
    for (u32 n = 0; threadIdx.x < 288 && scheduler.next(work);)
      for (int first = 0; first < work.tokens; first += TILE) load_tiles(keys, values, work, first, smem, n);
    cluster_sync();
  } else {
    warpgroup_reg_alloc();
    consumers<PrefillWork>(scheduler, q, smem);
    cluster_sync();  // this block must not exit while the other may still arrive on its barriers
  }
}
