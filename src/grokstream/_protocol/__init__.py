"""What is said to the CLI and what its output means. No I/O."""
