"""The fused ops of neural networks."""
