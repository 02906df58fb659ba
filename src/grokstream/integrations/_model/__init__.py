"""Grok Build behind a chat model's interface: a history in, and text or tool calls out."""
