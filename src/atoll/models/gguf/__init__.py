"""GGUF, the model format of llama.cpp and Ollama, in both directions."""
