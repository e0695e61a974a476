"""Generation at the tensor level, with the interface of torchtune."""
