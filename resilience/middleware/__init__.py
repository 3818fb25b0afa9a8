"""The layers. Each is bound into `async def layer(call, call_next)`, the shape that users write."""
