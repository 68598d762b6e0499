"""Models as folders, on the disk or the Hub, in every released format."""
