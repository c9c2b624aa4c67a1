"""New runs that are made from the record of an old one."""
