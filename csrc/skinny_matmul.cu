// out = x @ weights.T for up to ROWS rows, which takes as long as reading the weights does. At that size every launch
// shows, so the norm before it, and the activation or the residual after it, are folded in.
// workers/kernels/hopper/thin.py launches it.
//
// A block takes 16 rows of the weights at a time, in pieces of PIECE bytes. One thread copies, and WARPS multiply.
//
// Defined by the launcher: ROWS, PIECE, WARPS and STAGES.

#include "hopper.cuh"

constexpr int WIDER = FP8 ? 2 : 1;  // x is than the weights
constexpr int X = 16 * PIECE, NORM = X + ROWS * WIDER * PIECE, STAGE_BYTES = NORM + WIDER * PIECE;  // where in a stage
constexpr int GROUPS = (ROWS + 7) / 8;

struct Task {
  const float* scales;  // for each row of FP8 weights
  unsigned short* out;
  int rows, width, row_bytes, normed, gated, add;
  float eps;

  INLINE int steps() const { return (row_bytes + PIECE - 1) / PIECE; }
  INLINE int columns() const { return gated ? 8 : 16; }  // of the result, in a tile
  INLINE int tiles() const { return ((width + columns() - 1) / columns() - blockIdx.x + gridDim.x - 1) / gridDim.x; }
  INLINE int first_column(int tile) const { return (blockIdx.x + tile * gridDim.x) * columns(); }
};

// The maps count in words of 8 bytes. A box is a piece of 8 rows of the weights, or of all rows of the others.
// What it has beyond the last column is zero.
INLINE void feed(const TensorMap& x, const TensorMap& weights, const TensorMap& norm, const Task& task, u32 stages,
                 Ring<STAGES> ring) {
  const int steps = task.steps(), loads = task.tiles() * steps;
  const auto stage = [&](int n) { return stages + n % STAGES * STAGE_BYTES; };
  const auto load_weights = [&](int n) {
    const int step = n % steps, first = task.first_column(n / steps);
    ring.await_empty(n);
    ring.expect(n, X + (task.rows + task.normed) * WIDER * PIECE);
    copy(stage(n), weights, step * PIECE / 8, first, ring.full(n), read_once());
    copy(stage(n) + X / 2, weights, step * PIECE / 8, first + (task.gated ? task.width : 8), ring.full(n), read_once());
  };

  for (int n = 0; n < min(STAGES, loads); ++n) load_weights(n);
  prefetch(x), prefetch(norm);
  wait_for_earlier();
  for (int n = 0; n < loads; ++n) {
    const int step = n % steps;
    if (n >= STAGES) load_weights(n);
    copy(stage(n) + X, x, WIDER * step * PIECE / 8, 0, ring.full(n), read_again());
    if (task.normed) copy(stage(n) + NORM, norm, WIDER * step * PIECE / 8, 0, ring.full(n), read_again());
  }
}

INLINE void read(u32 (&four)[4], u32 address) {
  asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])
               : "r"(address)
               : "memory");
}

// A thread takes its inputs in a row. That is not the order that mma has in mind, but it is the same for both operands.
template <bool NORMED, bool SQUARING>
INLINE void accumulate(const Task& task, u32 stage, int at, float (&sum)[GROUPS][2][4], float (&squares)[GROUPS]) {
  const int row = threadIdx.x % 32 / 4;
  u32 weights[2][4], scales[4], x[4];
  read(weights[0], stage + row * PIECE + at), read(weights[1], stage + (row + 8) * PIECE + at);
#pragma unroll
  for (int part = 0; part < WIDER; ++part) {
    u32 a[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      a[i / 4][i % 4] = FP8 ? unpack(weights[i % 2][2 * part + i / 4], i / 2 % 2) : weights[i % 2][i / 2];
    if (NORMED) read(scales, stage + NORM + WIDER * at + 16 * part);
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
      read(x, stage + X + WIDER * (min(8 * group + row, task.rows - 1) * PIECE + at) + 16 * part);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (SQUARING) squares[group] += widen(x[i]).x * widen(x[i]).x + widen(x[i]).y * widen(x[i]).y;
        if (NORMED) asm("mul.rn." HALF "x2 %0, %0, %1;" : "+r"(x[i]) : "r"(scales[i]));
      }
      multiply(sum[group][0], a[0], x[0], x[1]), multiply(sum[group][1], a[1], x[2], x[3]);
    }
  }
}

// There is no branch within a stage, so that all its reads can be under way at once.
template <bool NORMED, bool SQUARING>
INLINE void multiply_tile(const Task& task, u32 stages, Ring<STAGES> ring, u32& n, float (&sum)[GROUPS][2][4],
                          float (&squares)[GROUPS]) {
  const int first = threadIdx.x / 32 * 64 + threadIdx.x % 4 * 16;
  for (int step = 0; step < task.steps(); ++step, ++n) {
    ring.await_full(n);
#pragma unroll
    for (int at = 0; at < PIECE; at += 64 * WARPS)
      accumulate<NORMED, SQUARING>(task, stages + n % STAGES * STAGE_BYTES, first + at, sum, squares);
    __syncwarp();
    if (threadIdx.x % 32 == 0) ring.release(n);
  }
}

// A thread's sums are for the weights' rows lane / 4 and 8 further, and for x's rows 2 * (lane % 4) and the next.
INLINE void consume(const Task& task, u32 stages, Ring<STAGES> ring) {
  __shared__ float sums[2][WARPS][GROUPS * 4][32], all_squares[WARPS][GROUPS * 8];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  wait_for_earlier();
  u32 n = 0;
  for (int tile = 0; tile < task.tiles(); ++tile) {
    const bool finishing = warp == tile % WARPS, squaring = task.normed && tile == 0;
    const auto row = [&](int i) { return i / 4 * 8 + lane % 4 * 2 + i % 2; };
    const auto column = [&](int i) { return task.first_column(tile) + lane / 4 + (i & 2) * 4; };
    const auto written = [&](int i) { return row(i) < task.rows && column(i) < task.width && !(task.gated && i & 2); };
    unsigned short before[GROUPS * 4] = {};
#pragma unroll
    for (int i = 0; i < GROUPS * 4; ++i)
      if (task.add && finishing && written(i)) before[i] = __ldcg(task.out + row(i) * task.width + column(i));
    float scales[2] = {1, 1};
    if (FP8 && finishing) {
      const int last = task.width - 1, upper = min(column(0), last);
      scales[0] = task.scales[upper], scales[1] = task.scales[task.gated ? task.width + upper : min(column(2), last)];
    }

    float sum[GROUPS][2][4] = {}, squares[GROUPS] = {};
    if (squaring) multiply_tile<true, true>(task, stages, ring, n, sum, squares);
    else if (task.normed) multiply_tile<true, false>(task, stages, ring, n, sum, squares);
    else multiply_tile<false, false>(task, stages, ring, n, sum, squares);

#pragma unroll
    for (int i = 0; i < GROUPS * 4; ++i) sums[tile % 2][warp][i][lane] = sum[i / 4][0][i % 4] + sum[i / 4][1][i % 4];
#pragma unroll
    for (int group = 0; group < GROUPS; ++group)
      if (squaring) {
        for (int apart = 1; apart < 4; apart *= 2) squares[group] += __shfl_xor_sync(~0u, squares[group], apart);
        if (lane % 4 == 0) all_squares[warp][8 * group + lane / 4] = squares[group];
      }
    asm volatile("bar.sync 1, %0;" ::"n"(32 * WARPS) : "memory");
    if (!finishing) continue;

    const auto whole = [&](int i) {
      float total = 0, square = 0;
      for (int each = 0; each < WARPS; ++each)
        total += sums[tile % 2][each][i][lane], square += all_squares[each][row(i)];
      return total * scales[i / 2 % 2] * (task.normed ? rsqrtf(square / (WIDER * task.row_bytes / 2) + task.eps) : 1);
    };
#pragma unroll
    for (int i = 0; i < GROUPS * 4; ++i)
      if (written(i)) {
        const float result = task.gated ? gated(whole(i), whole(i | 2)) : whole(i) + widen(before[i]).x;
        task.out[row(i) * task.width + column(i)] = narrow(result, 0);
      }
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS + 32, 1)
    skinny_matmul(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weights,
                const __grid_constant__ TensorMap norm, const float* scales, unsigned short* out, int rows, int width,
                int row_bytes, int normed, int gated, int add, float eps) {
  let_next_start();
  const Task task{scales, out, rows, width, row_bytes, normed, gated, add, eps};
  const u32 stages = shared_memory();
  const Ring<STAGES> ring{stages + STAGES * STAGE_BYTES};
  if (threadIdx.x == 0) ring.open(WARPS);
  __syncthreads();
  if (threadIdx.x < 32 * WARPS) consume(task, stages, ring);
  else if (threadIdx.x == 32 * WARPS) feed(x, weights, norm, task, stages, ring);
}
