"""Collectives between islands: torch.distributed groups, relayed over encrypted connections."""
