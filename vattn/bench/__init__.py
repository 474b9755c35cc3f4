"""The benchmark harness: workloads, and what is measured on them."""
