"""`Tensor`: its methods, its creation, its conversions and autocast."""
