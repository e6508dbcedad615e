"""The Python side of `jit`: tracing a call, guarding what it read, and replaying its side effects."""
