"""Inside a rank: what it tells the outside about itself."""
