"""Internal: tokenizers, chat templates, and turning tokens back into text."""
