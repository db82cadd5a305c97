"""The experiments of Clerico, Deligiannidis and Doucet (2023), one command each."""
