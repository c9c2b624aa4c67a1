"""One small process per allocation: it claims elements, starts their ranks and records what happens."""
