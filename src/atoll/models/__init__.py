"""The glue to transformers and peft: loading, adapters, and the packed and fused forward pass."""
