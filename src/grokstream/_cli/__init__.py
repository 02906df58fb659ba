"""The `grokstream` command. It uses the public API only."""
