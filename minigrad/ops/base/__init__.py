"""What every op is built on: promotion of operands, checks of axes, autocast marks, and rules for `vmap`."""
