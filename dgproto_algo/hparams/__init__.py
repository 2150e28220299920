"""How a hyper-parameter is declared, and those that all algorithms share. No torch here."""
