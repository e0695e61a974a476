"""The vocabulary in a GGUF file's metadata, which encodes a text as llama.cpp does."""
