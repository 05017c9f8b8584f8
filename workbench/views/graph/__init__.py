"""From a Model to what the renderer in `extensions/graph-view` draws."""
