"""feint's own method: surrogates say where to look, and every reply teaches the search."""
