"""Attacks that read only the victim's label."""
