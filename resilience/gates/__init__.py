"""Breakers, rate limits and budgets: each has its Lua, and one script decides for them all."""
