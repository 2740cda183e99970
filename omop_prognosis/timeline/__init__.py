"""Patients' records, cut at each sample's cutoff before any tokenizer or model sees them."""
