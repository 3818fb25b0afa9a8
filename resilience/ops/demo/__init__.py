"""`resilience demo`: the real OpenAI SDK meets an outage and a budget."""
