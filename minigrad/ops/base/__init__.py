"""What every op is built on: promotion of operands, checks of axes, and rules for `vmap`."""
