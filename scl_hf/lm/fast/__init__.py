"""The fast path of training: no padding, shared prefixes and a fused loss."""
