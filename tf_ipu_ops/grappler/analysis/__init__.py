"""What the passes find out about a graph before they change it."""
