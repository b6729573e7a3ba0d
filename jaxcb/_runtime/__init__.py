"""`context()` and `debug()`. Stored pickles name this package, so it must keep its path."""
