"""What a run is: its flags, hyper-parameters and code. No torch here."""
