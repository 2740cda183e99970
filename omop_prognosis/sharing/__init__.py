"""Bundles, their cards and the hub, and whether another hospital's data suit one."""
