"""Private copies of a workspace, the commands that run in one, and their verification."""
