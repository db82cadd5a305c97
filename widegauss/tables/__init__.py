"""Tables: reading CSV files, coding their cells, and learning a prior on them."""
