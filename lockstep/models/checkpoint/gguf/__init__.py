"""GGUF, the file format of llama.cpp, read as if it were the transformers checkpoint that it was converted from.

A file holds metadata and tensors, both under llama.cpp's names. `configs` turns the metadata into a config. Each
tensor becomes one or more `views`, which `layouts` puts in transformers' order and `names` gives transformers' names.
"""
