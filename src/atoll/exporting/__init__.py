"""`atoll export`: a run or a model as a transformers folder, a GGUF file or an Ollama folder."""
