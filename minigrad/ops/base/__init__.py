"""What every op is built on: type promotion, checks of axes, autocast policies and batching rules."""
