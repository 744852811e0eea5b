"""The public functions, and the run folder that they write and read."""
