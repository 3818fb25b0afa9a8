"""The layers. Each set of options is bound into `async def layer(call, call_next)`, as users write."""
