"""`jit`: from a traced call, through a plan, to LLVM IR and native code."""
