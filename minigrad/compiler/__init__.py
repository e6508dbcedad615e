"""`jit`, the compiler: tracing and guards (`frontend`), lowering and fusion (`schedule`), code (`cpu`, `cuda`)."""
