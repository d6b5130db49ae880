"""What a number rests on: a run's record, the text that its weights have seen, and the caveats of a score."""
