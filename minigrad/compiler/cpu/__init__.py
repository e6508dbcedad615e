"""The CPU back end: generating LLVM IR and running it. Only `cores` is imported before something is compiled."""
