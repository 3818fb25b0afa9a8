"""Takes a call from any way in, through the layers and gates, to its route."""
