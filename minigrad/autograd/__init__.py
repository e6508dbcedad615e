"""The tape, the backward walk over it, and `Tensor`."""
