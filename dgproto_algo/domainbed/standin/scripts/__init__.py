"""DomainBed's scripts, forwarded to dgproto's commands."""
