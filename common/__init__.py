"""What the scripts share: GAE, running statistics, random features, logging and plumbing. No algorithm lives here."""
