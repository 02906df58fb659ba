"""The engine that speaks the Agent Client Protocol with a running CLI."""
