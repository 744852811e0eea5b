"""Fitting what an attack needs beforehand."""
