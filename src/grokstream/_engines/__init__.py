"""The two ways to drive the CLI, behind one `Engine` protocol."""
