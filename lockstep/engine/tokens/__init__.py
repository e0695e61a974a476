"""From logits to text: processors, grammars, sampling, stopping and the output."""
