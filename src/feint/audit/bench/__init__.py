"""`feint.bench`: whole tables of runs, from a TOML suite."""
