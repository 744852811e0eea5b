"""Attacks. They search, and leave counting, judging and saving to the layers above."""
