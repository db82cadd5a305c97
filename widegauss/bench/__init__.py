"""`widegauss bench`: the time and memory of `network_moments`, beside plain torch."""
