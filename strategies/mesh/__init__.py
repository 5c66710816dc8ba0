"""The ranks: their axes and degrees, their process groups, and the collectives over those."""
