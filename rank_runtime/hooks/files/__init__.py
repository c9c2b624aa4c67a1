"""The patches through which a rank sees, and redirects, what the user's code writes. `writes` installs them."""
