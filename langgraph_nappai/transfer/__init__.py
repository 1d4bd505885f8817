"""`copy_threads`: moving threads from any saver into one of ours."""
