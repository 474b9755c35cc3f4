// What the decode attention kernels are told about a step. workers/attention/inputs.py defines the tables.

struct Segment {
  int row, req_id, start, end;
  int partial;  // or -1, to write straight to the output
};

// Which loads of K and V must wait for the kernels before this one.
enum Waits {
  LAST_TOKENS,  // only each segment's last tile, since this step has written no other
  ALL,
  NOTHING,  // the kernel before is a prefill kernel, which has waited and writes nothing that this one reads
};
