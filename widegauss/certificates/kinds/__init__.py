"""One file for each kind of certificate: its arithmetic, its wording and its verification."""
