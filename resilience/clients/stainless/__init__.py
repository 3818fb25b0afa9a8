"""openai and anthropic, which one generator (Stainless) has given the same insides."""
