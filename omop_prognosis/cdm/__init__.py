"""The normalised view of an OMOP database, on any engine."""
