"""Many calls from many processes, while workers, Redis and the provider fail. `make soak`."""
