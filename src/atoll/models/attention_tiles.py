"""To be removed once `parallel/` imports from `atoll.kernels`."""

from atoll.kernels.reference.tiled_attention import AttentionBlock, ScoreSettings, TiledAttention, merge, nothing

__all__ = ["AttentionBlock", "ScoreSettings", "TiledAttention", "merge", "nothing"]
