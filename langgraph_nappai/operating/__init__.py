"""What an operator does with threads: see their steps, answer them, resume them, end them."""
