"""Everything that touches DomainBed: the import hook, registration, and the stand-in."""
