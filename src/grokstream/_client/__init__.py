"""The objects that users hold: `Grok`, its streams and the warm agent."""
