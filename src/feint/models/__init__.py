"""Victims and surrogates, each with its preprocessing inside."""
