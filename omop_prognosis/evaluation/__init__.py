"""Estimators that stay right under censoring and competing events, and their intervals."""
