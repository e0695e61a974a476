"""What goes into an engine and what comes out of it: options, requests, results and streams."""
