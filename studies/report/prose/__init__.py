"""What a report says in words: its answer, its finding and its setup."""
