"""A simulated OMOP hospital whose true risks are known."""
