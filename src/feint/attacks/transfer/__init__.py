"""Attacks that craft on surrogates and try the result once."""
