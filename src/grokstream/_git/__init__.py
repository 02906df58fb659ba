"""Blocking git and file operations: copying a repository, diffing the copy and applying a patch.

This package imports only the standard library, so that `worker` starts quickly as a process.
"""
