"""The modules that a decoder is made of. They start on the meta device, and loading gives them memory and values."""
