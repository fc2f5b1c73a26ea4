"""Around a run: the command line, play, export, experience logs and Ray."""
