# The chart has no settings. Install it into the namespace that the manager and the relays are given.
