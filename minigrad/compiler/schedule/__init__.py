"""From a graph to a schedule of kernels: lowering, fusion and memory planning."""
