"""Train and fine-tune Hugging Face language models on the machines you have."""
