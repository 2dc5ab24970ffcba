"""Steps, the engine that runs them, and what long runs need. Knows nothing of layers."""
