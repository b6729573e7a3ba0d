"""What a function did wrong: arrays that it kept, values that it returned, and exceptions."""
