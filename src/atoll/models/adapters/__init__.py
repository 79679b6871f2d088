"""peft adapters and added tokens: finding, checking, merging and continuing them."""
