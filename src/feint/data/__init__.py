"""Images and labels, read as they are needed."""
