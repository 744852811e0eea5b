"""What a model's owner can put before it or after it, to be audited with it."""
