"""Programs built on the public API: the command line, the server and adapters."""
