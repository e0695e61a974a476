"""The sides that are compared, one to a file. Each engine is made from a model's name and a number of threads.

`generate(prompts, new)` continues lists of ids greedily, past any eos. It returns the new `tokens` of each, the
seconds to the `first` token, and the `total` seconds. `instruction_set()` is what the engine says that it uses.
"""
