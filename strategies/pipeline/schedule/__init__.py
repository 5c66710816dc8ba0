"""Pipeline schedules as data: the built-in ones, their transfers, their proof and their timing."""
