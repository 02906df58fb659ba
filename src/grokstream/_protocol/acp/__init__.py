"""The codec of the Agent Client Protocol, as the CLI implements it."""
