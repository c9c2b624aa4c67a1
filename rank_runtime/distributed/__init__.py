"""How ranks meet and talk: the process group, JSON over collectives, and a DDP that resumes exactly."""
