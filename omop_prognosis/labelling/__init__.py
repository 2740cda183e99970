"""From a cohort and an outcome to labels, and their split."""
