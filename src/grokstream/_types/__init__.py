"""Settings, events, results and errors: the types that every layer uses."""
