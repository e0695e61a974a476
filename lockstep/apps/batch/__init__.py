"""Jobs of many rows, shared by the command line and the Ray stages. Internal."""
