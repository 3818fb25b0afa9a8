"""The layers. Each is `async def layer(call, call_next)`, as a user's own is."""
