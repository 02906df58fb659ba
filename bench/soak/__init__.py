"""Thousands of seeded runs with random endings. It fails on any leak or wrong result."""
