"""The GPU back end, on CUDA graphs."""
