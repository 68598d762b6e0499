"""From a video to the pictures that an editor would accept as its cover."""
