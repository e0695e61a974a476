"""The compute thread, and how it shares each pass of the model among the jobs."""
