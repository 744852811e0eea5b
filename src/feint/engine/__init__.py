"""The oracle, and the loop that drives an attack over a cohort of images."""
