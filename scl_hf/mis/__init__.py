"""Maximum independent sets."""
