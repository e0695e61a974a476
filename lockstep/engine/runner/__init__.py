"""One step of the model: what goes in and out, and the ways to compile and run it."""
