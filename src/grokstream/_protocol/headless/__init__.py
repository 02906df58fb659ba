"""The codec of a headless run: its command line, and its `streaming-json` output."""
