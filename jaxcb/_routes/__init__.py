"""The ways in which the handler reaches a function. Each route is one file."""
