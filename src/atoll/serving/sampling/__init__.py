"""From logits to tokens: the sampler, logits processors and structured output."""
